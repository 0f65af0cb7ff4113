"""The gated delta rule and KDA: linear attention whose state is corrected at each token."""

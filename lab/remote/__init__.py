"""Running stored cases on other machines: over ssh, or by carrying an archive there."""

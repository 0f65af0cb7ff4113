# Every target does its own set-up. PYTHON=PATH names the Python 3.12+ to build on.
# ARGS goes to `oplab demo` or to pytest.
.PHONY: demo setup test test-newest-jax lint check-install results

demo:
	@python=$$(sh scripts/bootstrap.sh demo) && "$$python" -m lab demo $(ARGS)

setup:
	@sh scripts/bootstrap.sh all >/dev/null

test: setup
	.venv/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-newest-jax:
	@python=$$(sh scripts/bootstrap.sh newest) && "$$python" -m pip list | grep -iE '^(jax|libtpu) ' && \
		"$$python" -m pytest -q -m slow tests/test_jax_smoke.py $(ARGS)

lint: setup
	.venv/bin/python -m ruff check .
	.venv/bin/python -m ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/python -m mypy

check-install: setup
	sh scripts/check_install.sh

results: setup
	.venv/bin/python -m experiments

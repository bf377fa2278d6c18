"""fljax beside its peers. Run each as `python -m benchmarks.NAME --peer=PYTHON_WITH_TORCH`."""

"""One binary per table or figure. Run each as `python -m experiments.NAME`."""

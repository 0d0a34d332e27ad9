"""The demo: a tiny trained model, and a script that samples it with and without W8A8."""

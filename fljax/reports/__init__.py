"""Tables, figures and pages, made from what a folder holds."""

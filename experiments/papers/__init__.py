"""What the scripts for the papers' tables share."""

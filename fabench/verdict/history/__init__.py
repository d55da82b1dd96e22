"""Where each case changed over a range of commits, and what to measure next: pure functions of the measurements."""

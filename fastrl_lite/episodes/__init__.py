"""Episodes among flat rows: which row follows which, n-step windows and their fold, returns and advantages."""

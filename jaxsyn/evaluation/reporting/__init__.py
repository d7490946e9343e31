"""Terminal and HTML reports of evaluation results."""

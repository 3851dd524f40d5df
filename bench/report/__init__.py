"""Results as terminal text, Markdown and a chart."""

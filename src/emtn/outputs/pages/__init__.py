"""The layout template, style sheet and Content-Security-Policy shared by all HTML pages."""

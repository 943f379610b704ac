"""Knowledge distillation: cached soft masks, and patch features."""

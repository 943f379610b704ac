"""Quality control: checks that flag a result for review. They change no measurement."""

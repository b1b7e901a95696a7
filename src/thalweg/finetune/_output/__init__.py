"""What a run writes: its folder, checkpoint, record, report and model."""

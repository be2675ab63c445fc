"""Pictures of experience: charts of returns and actions, and episodes as GIFs."""

"""The probe: a small model that learns the label from decoded rows. Only `models.py` imports scikit-learn."""

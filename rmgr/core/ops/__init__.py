"""The operations that users and agents cause. Each checks first and changes after."""

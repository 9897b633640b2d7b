"""Ground that our packages share. It is not public: any of it may change in any release."""

"""What each measure computes, once a layer and once a pair."""

"""Speed, as ratios to peers that are measured in the same run. docs/performance.md has the method."""

"""DeepTrack: Li, Li and Porikli, BMVC 2014."""

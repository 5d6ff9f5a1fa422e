"""One package per tracker."""

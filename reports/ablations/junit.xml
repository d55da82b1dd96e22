<?xml version="1.0" encoding="utf-8"?>
<testsuites name="ablations" tests="0" failures="0" errors="0">
  <testsuite name="ablations" tests="0" failures="0" errors="0" skipped="0" />
</testsuites>

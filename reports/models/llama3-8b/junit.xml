<?xml version="1.0" encoding="utf-8"?>
<testsuites name="model-llama3-8b" tests="0" failures="0" errors="0">
  <testsuite name="model-llama3-8b" tests="0" failures="0" errors="0" skipped="0" />
</testsuites>

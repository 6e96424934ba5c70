<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="isobit conformance" tests="{{ report.results | length }}" failures="{{ report.failed }}" skipped="{{ report.skipped }}">
{% for device, results in report.results | groupby("device", case_sensitive=true) %}
  <testsuite name="{{ device }}" tests="{{ results | length }}" failures="{{ results | selectattr("failure") | list | length }}" skipped="{{ results | selectattr("reason") | list | length }}">
{% if device in report.devices %}
    <properties><property name="device" value="{{ report.devices[device] }}"/></properties>
{% endif %}
{% for result in results %}
    <testcase classname="{{ device }}" name="{{ result.name }}">
{%- if result.failure %}<failure type="{{ result.failure.check }}" message="{{ result.failure.detail }}">{{ result.failure.text }}</failure>
{%- elif result.reason %}<skipped message="{{ result.reason }}"/>
{%- endif %}<system-out>{{ result.grade }}{% if result.precision %} ({{ result.precision }}){% endif %}: {{ result.cases }} cases passed, {{ result.declined }} declined</system-out></testcase>
{% endfor %}
  </testsuite>
{% endfor %}
</testsuites>

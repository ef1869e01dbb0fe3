# A Prometheus configuration for one rmgr cluster. Beside it, put alerts.yml and:
#   rmgr.token    from `rmgr token create prometheus --role viewer`
#   rmgr-ca.pem   a copy of ca.pem in the master's directory
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rmgr
    scrape_interval: 15s
    scheme: https
    authorization:
      credentials_file: rmgr.token
    tls_config:
      ca_file: rmgr-ca.pem
    static_configs:
      # Every master. A standby answers 503, and so shows as down.
      - targets: ["head.lab.example:7460"]

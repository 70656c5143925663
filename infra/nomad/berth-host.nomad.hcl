# A host agent on every node of a pool. Each node needs a token of its own, until it has joined.
#
#   nomad var put nomad/jobs/berth-host config=@host.toml join_token_NODE="$(berth hosts token)"
#   nomad job run berth-host.nomad.hcl
#
# Sandboxes run outside the task, so that they outlive it. Nomad does not see what they use: give
# Berth these nodes to itself.

variable "berth" {
  description = "The program, as installed on the nodes"
  default     = "/usr/bin/berth"
}

variable "data_dir" {
  description = "Outside the allocation, since it holds the host's identity and its sandboxes"
  default     = "/var/lib/berth"
}

variable "node_pool" {
  default = "berth"
}

job "berth-host" {
  type      = "system"
  node_pool = var.node_pool

  update {
    max_parallel = 1
    stagger      = "30s"
  }

  group "host" {
    network {
      port "host" { static = 7072 }
      port "metrics" { static = 7074 }
    }

    # While it is down its sandboxes have no network, so never give up on it.
    restart {
      mode     = "delay"
      delay    = "2s"
      attempts = 20
      interval = "1m"
    }

    service {
      provider = "nomad"
      name     = "berth-metrics"
      port     = "metrics"
    }

    task "host" {
      # It needs root and the machine's own namespaces.
      driver       = "raw_exec"
      kill_signal  = "SIGTERM"
      kill_timeout = "30s"

      config {
        command = var.berth
        args = [
          "host",
          "--data-dir", var.data_dir,
          "--config", "${NOMAD_SECRETS_DIR}/config.toml",
          "--listen", "${NOMAD_ADDR_host}",
          "--advertise", "${NOMAD_ADDR_host}",
          "--name", "${node.unique.name}",
        ]
      }

      env {
        BERTH_FLEET_JOIN_TOKEN_FILE    = "${NOMAD_SECRETS_DIR}/join-token"
        BERTH_TELEMETRY_LOG_FORMAT     = "json"
        BERTH_TELEMETRY_METRICS_LISTEN = "${NOMAD_ADDR_metrics}"
      }

      template {
        data        = "{{ with nomadVar \"nomad/jobs/berth-host\" }}{{ .config }}{{ end }}"
        destination = "secrets/config.toml"
        perms       = "600"
        # So that a change does not stop every agent at once.
        splay = "1m"
      }

      template {
        data        = <<-TEMPLATE
          {{- with nomadVar "nomad/jobs/berth-host" }}
          {{- index . (printf "join_token_%s" (env "node.unique.name")) }}
          {{- end -}}
        TEMPLATE
        destination = "secrets/join-token"
        perms       = "600"
        change_mode = "noop"
      }

      resources {
        cpu    = 1000
        memory = 4096
      }
    }
  }
}

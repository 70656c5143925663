# The API replicas. Each first brings the database's schema up to date.
#
#   nomad var put nomad/jobs/berth-serve config=@serve.toml master_key=@master.key
#   nomad job run -var user_id="$(id -u berth)" berth-serve.nomad.hcl
#   nomad action -job berth-serve -group api -task serve bootstrap

variable "berth" {
  description = "The program, as installed on the nodes"
  default     = "/usr/bin/berth"
}

variable "user" {
  default = "berth"
}

variable "user_id" {
  description = "That user's ID, the same on every node. Nomad gives it the secrets only by number"
  type        = number
}

variable "replicas" {
  default = 2
}

variable "api_port" {
  default = 7070
}

variable "node_pool" {
  default = "default"
}

locals {
  settings = {
    BERTH_CONFIG                = "$${NOMAD_SECRETS_DIR}/config.toml"
    BERTH_FLEET_MASTER_KEY_FILE = "$${NOMAD_SECRETS_DIR}/master.key"
  }
  # Files in the task's secrets folder, and the items of the job's variable that fill them.
  files = { "config.toml" = "config", "master.key" = "master_key" }
}

job "berth-serve" {
  node_pool = var.node_pool

  update {
    max_parallel = 1
  }

  group "api" {
    count = var.replicas

    # Hosts are given the replicas' addresses, so the ports are fixed.
    network {
      port "api" { static = var.api_port }
      port "control" { static = 7071 }
      port "metrics" { static = 7073 }
    }

    # It cannot start while Postgres is down, and must come back with it.
    restart {
      mode     = "delay"
      delay    = "5s"
      attempts = 10
      interval = "1m"
    }

    service {
      provider = "nomad"
      name     = "berth-api"
      port     = "api"

      # Not /readyz, which waits for hosts, which wait for a replica.
      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "2s"
      }
    }

    service {
      provider = "nomad"
      name     = "berth-metrics"
      port     = "metrics"
    }

    task "migrate" {
      driver = "raw_exec"
      user   = var.user
      env    = local.settings

      lifecycle {
        hook = "prestart"
      }

      config {
        command = var.berth
        args    = ["migrate"]
      }

      dynamic "template" {
        for_each = local.files
        content {
          data        = "{{ with nomadVar \"nomad/jobs/berth-serve\" }}{{ .${template.value} }}{{ end }}"
          destination = "secrets/${template.key}"
          perms       = "600"
          uid         = var.user_id
        }
      }
    }

    task "serve" {
      driver = "raw_exec"
      user   = var.user
      env = merge(local.settings, {
        BERTH_TELEMETRY_LOG_FORMAT     = "json"
        BERTH_TELEMETRY_METRICS_LISTEN = "$${NOMAD_ADDR_metrics}"
      })
      kill_signal  = "SIGTERM"
      kill_timeout = "30s"

      config {
        command = var.berth
        args    = ["serve", "--listen", "${NOMAD_ADDR_api}", "--control-listen", "${NOMAD_ADDR_control}"]
      }

      dynamic "template" {
        for_each = local.files
        content {
          data        = "{{ with nomadVar \"nomad/jobs/berth-serve\" }}{{ .${template.value} }}{{ end }}"
          destination = "secrets/${template.key}"
          perms       = "600"
          uid         = var.user_id
        }
      }

      action "bootstrap" {
        command = var.berth
        args    = ["bootstrap"]
      }

      resources {
        cpu    = 1000
        memory = 1024
      }
    }
  }
}

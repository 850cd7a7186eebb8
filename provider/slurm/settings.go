// Package slurm runs each pod as a batch job of Slurm, whose batch step is this program
// running the supervisor over Apptainer. The agent is an ordinary user's, on a login node.
package slurm

import (
	"time"

	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Settings are the slurm provider's variables.
type Settings struct {
	SharedDir setting.Path `section:"The slurm provider" env:"VKUBELET_SLURM_SHARED_DIR,required" allowed:"the path of a folder" doc:"Where images, logs and the jobs' files are kept. The compute nodes must have it at the same path."`

	Partition         string        `env:"VKUBELET_SLURM_PARTITION" default:"Slurm's default" allowed:"a partition's name" doc:"The partition of jobs, which also gives the Node its capacity."`
	Account           string        `env:"VKUBELET_SLURM_ACCOUNT" default:"the user's default" allowed:"an account's name" doc:"The account that jobs are charged to."`
	QOS               string        `env:"VKUBELET_SLURM_QOS" default:"the account's default" allowed:"the name of a QOS" doc:"The quality of service of jobs."`
	TimeLimit         time.Duration `env:"VKUBELET_SLURM_TIME_LIMIT" default:"the partition's" min:"1m" doc:"The time limit of jobs."`
	AllowedPartitions []string      `env:"VKUBELET_SLURM_ALLOWED_PARTITIONS" allowed:"names joined by commas" doc:"Other partitions that a pod's annotation may choose."`
	AllowedAccounts   []string      `env:"VKUBELET_SLURM_ALLOWED_ACCOUNTS" allowed:"names joined by commas" doc:"Other accounts that a pod's annotation may choose."`
	AllowedQOS        []string      `env:"VKUBELET_SLURM_ALLOWED_QOS" allowed:"names joined by commas" doc:"Other qualities of service that a pod's annotation may choose."`
	MaxTimeLimit      time.Duration `env:"VKUBELET_SLURM_MAX_TIME_LIMIT" default:"the time limit of jobs" min:"1m" doc:"The longest time limit that a pod's annotation may choose."`
	PollPeriod        time.Duration `env:"VKUBELET_SLURM_POLL_PERIOD" envDefault:"30s" min:"100ms" max:"10m" doc:"How often one squeue asks about all jobs."`

	Network          string              `env:"VKUBELET_SLURM_NETWORK" envDefault:"private" oneof:"private,host" doc:"With host, every pod is on its compute node's network, where the node's other users can reach it."`
	LinkAddress      setting.BindAddress `env:"VKUBELET_SLURM_LINK_ADDRESS" default:"a free port, on all addresses" doc:"Where the agent listens for its jobs."`
	AdvertiseAddress string              `env:"VKUBELET_SLURM_ADVERTISE_ADDRESS" default:"this host's name and addresses" allowed:"a host name or an IP address" doc:"Where compute nodes reach the agent."`
	ScratchDir       setting.Path        `env:"VKUBELET_SLURM_SCRATCH_DIR" default:"the job's TMPDIR, or else /tmp" allowed:"the path of a folder on the compute nodes" doc:"A local disk for emptyDirs and for what containers write."`
	ImageCacheSize   setting.Bytes       `env:"VKUBELET_SLURM_IMAGE_CACHE_SIZE" envDefault:"50Gi" min:"1Mi" doc:"The most that images take of the shared folder."`

	// The groups below are shared with other providers.
	Supervisor       supervisor.Options
	AllowedHostPaths setting.FolderList `env:"VKUBELET_ALLOWED_HOST_PATHS"`
	PodsRouted       bool               `env:"VKUBELET_PODS_ROUTED" envDefault:"false"`

	// Complete fills in the rest.
	// environ is all that Slurm's commands get of the agent's environment, as NAME=value.
	environ []string
	// path is the agent's PATH.
	path string
}

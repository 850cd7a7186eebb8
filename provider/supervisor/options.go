package supervisor

import (
	"cmp"
	"time"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// Options are the operator's settings. A provider that holds them in its own Settings
// gets their variables. The zero value stands for the defaults.
type Options struct {
	LogMaxSize  setting.Bytes `env:"VKUBELET_POD_LOG_MAX_SIZE" envDefault:"10Mi" min:"1Ki" doc:"The size at which a container's log file is rotated."`
	LogMaxFiles int           `env:"VKUBELET_POD_LOG_MAX_FILES" envDefault:"5" min:"2" doc:"The most log files kept for one run of a container."`
	MaxBackOff  time.Duration `env:"VKUBELET_MAX_RESTART_BACKOFF" envDefault:"5m" min:"1s" max:"5m" doc:"The longest wait in CrashLoopBackOff."`
	StartKeeper *bool         `env:"VKUBELET_START_KEEPER" envDefault:"true" doc:"Start the keeper, which holds the pods, if it is not running; false leaves the keeper to its own systemd unit, and is what vkubelet.service sets. The slurm provider has no keeper."`
}

func (o Options) withDefaults() Options {
	o.LogMaxSize = cmp.Or(o.LogMaxSize, 10<<20)
	o.LogMaxFiles = cmp.Or(o.LogMaxFiles, 5)
	o.MaxBackOff = cmp.Or(o.MaxBackOff, 5*time.Minute)
	return o
}

// ExternalKeeper reports whether something else, such as systemd, starts the keeper.
func (o Options) ExternalKeeper() bool { return o.StartKeeper != nil && !*o.StartKeeper }

// CgroupOptions are more settings, for a provider that puts each pod in a cgroup.
type CgroupOptions struct {
	PodMaxPIDs int `env:"VKUBELET_POD_MAX_PIDS" envDefault:"4096" min:"0" doc:"The most processes and threads in one pod; 0 sets no limit. The process provider applies it where pods have cgroups."`
}

// HostPathOptions are more settings, for a provider whose pods may not have every path of the host.
type HostPathOptions struct {
	AllowedHostPaths setting.FolderList `env:"VKUBELET_ALLOWED_HOST_PATHS" allowed:"the paths of folders, joined by commas or colons" doc:"A hostPath volume must lie in one of these, on the machine where the pod runs. Any pod may then read and write there, as far as its user can."`
}

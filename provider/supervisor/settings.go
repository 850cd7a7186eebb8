package supervisor

import (
	"time"

	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// Settings are the variables that providers built on the supervisor share.
type Settings struct {
	PodLogMaxSize     setting.Bytes `env:"VKUBELET_POD_LOG_MAX_SIZE" envDefault:"10Mi" min:"1Ki" doc:"The size at which a container's log file is rotated."`
	PodLogMaxFiles    int           `env:"VKUBELET_POD_LOG_MAX_FILES" envDefault:"5" min:"2" doc:"The most log files kept for one run of a container."`
	MaxRestartBackOff time.Duration `env:"VKUBELET_MAX_RESTART_BACKOFF" envDefault:"5m" min:"1s" max:"5m" doc:"The longest wait in CrashLoopBackOff."`
	PodMaxPIDs        int           `env:"VKUBELET_POD_MAX_PIDS" envDefault:"4096" min:"0" doc:"The most processes and threads in one pod; 0 sets no limit. The process provider applies it where pods have cgroups."`
	StartKeeper       bool          `env:"VKUBELET_START_KEEPER" envDefault:"true" doc:"Start the keeper, which holds the pods, if it is not running; false leaves the keeper to its own systemd unit, and is what vkubelet.service sets."`
}

// Options returns what Open takes.
func (s Settings) Options() Options {
	return Options{
		Logs:           crilog.Limits{MaxSize: int64(s.PodLogMaxSize), MaxFiles: s.PodLogMaxFiles},
		MaxBackOff:     s.MaxRestartBackOff,
		ExternalKeeper: !s.StartKeeper,
	}
}

package process

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Settings are the process provider's variables.
type Settings struct {
	Supervisor supervisor.Options       `section:"The container, process and slurm providers"`
	Cgroups    supervisor.CgroupOptions `section:"The container and process providers"`

	UIDs           UIDRange           `section:"The process provider" env:"VKUBELET_PROCESS_UID_RANGE" envDefault:"1900000000-1900065535" allowed:"first-last, within 1-2147483647" doc:"Under a root agent, each pod runs as one of these users. Nothing else on the host may use them."`
	AllowRunAsUser bool               `env:"VKUBELET_PROCESS_ALLOW_RUN_AS_USER" envDefault:"false" doc:"Let pods choose their user, root included, through securityContext."`
	Path           setting.SearchPath `env:"VKUBELET_PROCESS_PATH" default:"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin, after /opt/homebrew/bin on macOS" allowed:"absolute paths joined by colons" doc:"The PATH of containers that set none."`
	ReadablePaths  setting.FolderList `env:"VKUBELET_PROCESS_READABLE_PATHS" allowed:"the paths of folders, joined by commas or colons" doc:"What confined pods may read although it would be hidden from them, such as ~/.pyenv. The agent's own files stay hidden."`
	Unconfined     bool               `env:"VKUBELET_PROCESS_UNCONFINED" envDefault:"false" doc:"Let the pods of an agent that is not root do all that its user can, which includes reading the node's key and each other's Secrets."`

	supervisor.HostPathOptions `section:"The process and slurm providers"`

	// Complete fills in the rest.
	stateDir string
	// home and runtimeDir are the agent's HOME and XDG_RUNTIME_DIR, and may be empty.
	home, runtimeDir string
	// credentials are the agent's files to hide from confined pods.
	credentials []string

	// isolation is what CheckHost found, so that Open need not start trial processes again.
	isolation *isolation
}

func defaultPath() setting.SearchPath {
	const system = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	if runtime.GOOS == "darwin" {
		return "/opt/homebrew/bin:" + system
	}
	return system
}

// Complete implements provider.Completer.
func (s *Settings) Complete(agent provider.AgentSettings, loader *setting.Loader) {
	s.stateDir = agent.StateDir
	s.home = loader.Getenv("HOME")
	s.runtimeDir = loader.Getenv("XDG_RUNTIME_DIR")
	s.credentials = agent.CredentialFiles
	s.Path = cmp.Or(s.Path, defaultPath()) // a value such as ":" names no folder
	if agent.Resetting {
		s.Supervisor.StartKeeper = new(true) // its unit may be stopped or gone
		s.Unconfined = true                  // no pod will start, so the host need not be able to confine one
	}
}

// UIDRange is a range of user IDs, both ends included.
type UIDRange struct {
	First, Last uint32
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *UIDRange) UnmarshalText(text []byte) error {
	from, to, _ := strings.Cut(string(text), "-")
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 31)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 31)
	switch {
	case firstErr != nil || lastErr != nil:
		return errors.New("not a range of user IDs")
	case first == 0:
		return errors.New("it includes root")
	case first > last:
		return errors.New("it ends before it starts")
	}
	*r = UIDRange{uint32(first), uint32(last)}
	return nil
}

func (r UIDRange) String() string { return fmt.Sprintf("%d-%d", r.First, r.Last) }

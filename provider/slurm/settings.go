// Package slurm runs each pod as a batch job of Slurm, whose batch step is this program
// running the supervisor over Apptainer. The agent is an ordinary user's, on a login node.
package slurm

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// Settings are the slurm provider's variables.
type Settings struct {
	SharedDir setting.Path `section:"The slurm provider" env:"VKUBELET_SLURM_SHARED_DIR,required" allowed:"the path of a folder" doc:"Where images, logs and the jobs' files are kept. The compute nodes must have it at the same path."`

	Partition         string          `env:"VKUBELET_SLURM_PARTITION" default:"Slurm's default" allowed:"a partition's name" doc:"The partition of jobs, which also gives the Node its capacity."`
	Account           string          `env:"VKUBELET_SLURM_ACCOUNT" default:"the user's default" allowed:"an account's name" doc:"The account that jobs are charged to."`
	QOS               string          `env:"VKUBELET_SLURM_QOS" default:"the account's default" allowed:"the name of a QOS" doc:"The quality of service of jobs."`
	TimeLimit         batch.TimeLimit `env:"VKUBELET_SLURM_TIME_LIMIT" default:"the partition's" allowed:"a time such as 90m, 2h or 2d, or as for sbatch, such as 2:00:00 or 1-0" doc:"The time limit of jobs."`
	AllowedPartitions []string        `env:"VKUBELET_SLURM_ALLOWED_PARTITIONS" allowed:"names joined by commas" doc:"Other partitions that a pod's annotation may choose."`
	AllowedAccounts   []string        `env:"VKUBELET_SLURM_ALLOWED_ACCOUNTS" allowed:"names joined by commas" doc:"Other accounts that a pod's annotation may choose."`
	AllowedQOS        []string        `env:"VKUBELET_SLURM_ALLOWED_QOS" allowed:"names joined by commas" doc:"Other qualities of service that a pod's annotation may choose."`
	MaxTimeLimit      batch.TimeLimit `env:"VKUBELET_SLURM_MAX_TIME_LIMIT" default:"the time limit of jobs" allowed:"a time such as 90m, 2h or 2d, or as for sbatch, such as 2:00:00 or 1-0" doc:"The longest time limit that a pod's annotation may choose."`
	PollPeriod        time.Duration   `env:"VKUBELET_SLURM_POLL_PERIOD" envDefault:"30s" min:"100ms" max:"10m" doc:"How often one squeue asks about all jobs."`

	Network          string              `env:"VKUBELET_SLURM_NETWORK" envDefault:"private" oneof:"private,host" doc:"With host, every pod is on its compute node's network, where the node's other users can reach it."`
	LinkAddress      setting.BindAddress `env:"VKUBELET_SLURM_LINK_ADDRESS" default:"a free port, on all addresses" allowed:"host:port, or :port for all addresses" doc:"Where the agent listens for its jobs."`
	AdvertiseAddress string              `env:"VKUBELET_SLURM_ADVERTISE_ADDRESS" default:"this host's name and addresses" allowed:"a host name or an IP address" doc:"Where compute nodes reach the agent."`
	ScratchDir       setting.Path        `env:"VKUBELET_SLURM_SCRATCH_DIR" default:"the job's TMPDIR, or else /tmp" allowed:"the path of a folder on the compute nodes" doc:"A local disk for emptyDirs and for what containers write."`
	ImageCacheSize   setting.Bytes       `env:"VKUBELET_SLURM_IMAGE_CACHE_SIZE" envDefault:"50Gi" min:"1Mi" doc:"The most that images take of the shared folder."`

	// The groups below are shared with other providers.
	Supervisor                 supervisor.Options `section:"The container, process and slurm providers" except:"VKUBELET_START_KEEPER"`
	Registry                   registry.Options   `section:"Images of the container and slurm providers"`
	supervisor.HostPathOptions `section:"The process and slurm providers"`
	provider.RoutingOptions    `section:"The cluster and slurm providers"`

	// Complete fills in the rest.
	// environ is all that Slurm's commands get of the agent's environment, as NAME=value.
	environ []string
	// path is the agent's PATH.
	path string
	// privatePaths are the folders and credentials that no pod may have as a hostPath.
	privatePaths   []string
	clusterDomain  string
	exports        bool
	allowedFolders *hostpath.Allowed
}

// Complete implements provider.Completer.
func (s *Settings) Complete(agent provider.AgentSettings, loader *setting.Loader) {
	s.clusterDomain = agent.ClusterDomain
	s.exports = agent.Exports
	s.path = searchPath(loader.Getenv("PATH"))
	s.environ = batch.Environ(loader.Getenv)
	s.Registry.Complete(loader)
	s.allowedFolders = hostpath.Resolve(s.AllowedHostPaths)
	s.completeNames(loader)
	s.completeAddresses(loader)
	checkFolder(loader, "VKUBELET_SLURM_SHARED_DIR", s.SharedDir)
	checkFolder(loader, "VKUBELET_SLURM_SCRATCH_DIR", s.ScratchDir)
	if s.MaxTimeLimit > 0 && s.MaxTimeLimit < s.TimeLimit {
		loader.Refuse("VKUBELET_SLURM_MAX_TIME_LIMIT", "it is less than VKUBELET_SLURM_TIME_LIMIT")
	}

	private := slices.Concat([]string{string(s.SharedDir), agent.StateDir, string(s.Registry.DockerConfig)}, agent.CredentialFiles)
	if home := loader.Getenv("HOME"); filepath.IsAbs(home) {
		// This also keeps out the home itself, whose start-up files a pod could change.
		private = append(private, filepath.Join(home, ".ssh"))
	}
	s.privatePaths = slices.DeleteFunc(private, func(path string) bool { return path == "" })
}

// searchPath leaves out relative folders, which would mean others in a job.
func searchPath(path string) string {
	folders := slices.DeleteFunc(filepath.SplitList(path), func(dir string) bool { return !filepath.IsAbs(dir) })
	return cmp.Or(strings.Join(folders, ":"), "/usr/local/bin:/usr/bin:/bin")
}

func (s *Settings) completeNames(loader *setting.Loader) {
	valid := regexp.MustCompile(`^[\pL\pN_][\pL\pN_.@+:/-]*$`)
	one := func(variable, name string) string {
		// sinfo shows the default partition with a star.
		name = strings.TrimSuffix(name, "*")
		if loader.Given(variable) && !valid.MatchString(name) {
			loader.Refuse(variable, "%s is not one name of letters, digits and the signs _.@+:/-", setting.Quote(name))
		}
		return name
	}
	list := func(variable string, items []string) (names []string) {
		for name := range strings.FieldsSeq(strings.Join(items, " ")) {
			names = append(names, one(variable, name))
		}
		return names
	}
	s.Partition = one("VKUBELET_SLURM_PARTITION", s.Partition)
	s.Account = one("VKUBELET_SLURM_ACCOUNT", s.Account)
	s.QOS = one("VKUBELET_SLURM_QOS", s.QOS)
	s.AllowedPartitions = list("VKUBELET_SLURM_ALLOWED_PARTITIONS", s.AllowedPartitions)
	s.AllowedAccounts = list("VKUBELET_SLURM_ALLOWED_ACCOUNTS", s.AllowedAccounts)
	s.AllowedQOS = list("VKUBELET_SLURM_ALLOWED_QOS", s.AllowedQOS)
}

func (s *Settings) completeAddresses(loader *setting.Loader) {
	const link, advertise = "VKUBELET_SLURM_LINK_ADDRESS", "VKUBELET_SLURM_ADVERTISE_ADDRESS"
	if loader.Given(link) && s.LinkAddress == "" {
		loader.Refuse(link, "jobs need the link, so it cannot be off")
	}
	s.AdvertiseAddress = strings.TrimSuffix(strings.TrimPrefix(s.AdvertiseAddress, "["), "]")
	switch ip, _ := netip.ParseAddr(s.AdvertiseAddress); {
	case s.AdvertiseAddress == "":
	case !setting.IsHost(s.AdvertiseAddress):
		loader.Refuse(advertise, "not one host without a port; the port is that of %s", link)
	case ip.IsUnspecified() || ip.Zone() != "":
		loader.Refuse(advertise, "another host cannot dial this address")
	}
}

// checkFolder refuses the characters that Slurm's file name patterns, Apptainer's options and those of overlayfs give a meaning.
func checkFolder(loader *setting.Loader, variable string, path setting.Path) {
	for _, char := range path {
		if strings.ContainsRune(`%\,:"`, char) || unicode.IsControl(char) {
			loader.Refuse(variable, "Slurm or Apptainer would misread the %q in it", char)
		}
	}
}

// onHostNetwork reports whether every pod is on its compute node's network.
func (s *Settings) onHostNetwork() bool { return s.Network == "host" }

// site is what each job is told of the settings.
func (s *Settings) site() spool.Site {
	return spool.Site{
		Path:             s.path,
		HostNetwork:      s.onHostNetwork(),
		ScratchDir:       string(s.ScratchDir),
		AllowedHostPaths: s.AllowedHostPaths,
		PrivatePaths:     s.privatePaths,
		ClusterDomain:    s.clusterDomain,
		LogMaxSize:       int64(s.Supervisor.LogMaxSize),
		LogMaxFiles:      s.Supervisor.LogMaxFiles,
		MaxBackOff:       s.Supervisor.MaxBackOff,
	}
}

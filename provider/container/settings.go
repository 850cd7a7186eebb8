package container

import (
	"errors"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/component-helpers/node/util/sysctl"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/container/routes"
	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/dns"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

// Settings are the container provider's variables.
type Settings struct {
	Supervisor supervisor.Options       `section:"The container, process and slurm providers"`
	Cgroups    supervisor.CgroupOptions `section:"The container and process providers"`

	Runtime          string             `section:"The container provider" env:"VKUBELET_OCI_RUNTIME" default:"crun, else runc, from PATH; runc where the cgroup layout is hybrid" allowed:"the name or path of a program" doc:"The OCI runtime that starts containers."`
	Handlers         RuntimeHandlers    `env:"VKUBELET_RUNTIME_HANDLERS" allowed:"name=program, joined by commas, such as nvidia=/usr/bin/nvidia-container-runtime; flags may follow a program" doc:"The programs behind the handlers that RuntimeClasses name. Each must have runc's command line. The handler runc needs no entry, nor does crun where it is installed."`
	LogDir           setting.Path       `env:"VKUBELET_POD_LOG_DIR" envDefault:"/var/log/pods" allowed:"the path of a folder" doc:"Where containers' logs are kept, in the kubelet's layout. Links to them go in the folder named containers beside it."`
	KubeletDir       setting.Path       `env:"VKUBELET_KUBELET_DIR" envDefault:"/var/lib/kubelet" allowed:"the path of a folder" doc:"Where CSI drivers, device plugins and their exporters find the node, and where CSI volumes are mounted. Their manifests must name the same folder."`
	CDISpecDirs      setting.FolderList `env:"VKUBELET_CDI_SPEC_DIRS" envDefault:"/etc/cdi:/var/run/cdi" allowed:"the paths of folders, joined by commas or colons" doc:"Where the specs are of the CDI devices that device plugins name. A later folder overrides an earlier one."`
	SeccompDir       setting.Path       `env:"VKUBELET_SECCOMP_DIR" envDefault:"/var/lib/kubelet/seccomp" allowed:"the path of a folder" doc:"Where seccomp profiles of type Localhost are found."`
	UserNamespaceIDs userns.Pool        `env:"VKUBELET_USER_NAMESPACE_ID_RANGE" default:"the subordinate IDs of the user kubelet, else 65536-1899954175" allowed:"first-last, in whole blocks of 65536 and without the first, such as 65536-7274495" doc:"Each pod with hostUsers: false gets 65536 of these user and group IDs. Nothing else on the host may use them, another agent included."`
	UnsafeSysctls    Sysctls            `env:"VKUBELET_ALLOWED_UNSAFE_SYSCTLS" allowed:"names joined by commas, each of which may end in *, such as net.core.somaxconn,kernel.msg*" doc:"The sysctls that pods may set besides the safe ones. Each must belong to a pod's network or IPC namespace."`

	Network network.Options `section:"The container provider's network"`
	DNS     dns.Options
	Images  registry.Options `section:"Images of the container and slurm providers"`

	ReservedCPU    setting.MilliCPU `section:"The container provider's resources" env:"VKUBELET_RESERVED_CPU" envDefault:"100m" allowed:"cores such as 1 or 0.5, thousandths such as 500m, or 0" doc:"CPU kept for the host, and left out of the Node's allocatable."`
	ReservedMemory setting.Bytes    `env:"VKUBELET_RESERVED_MEMORY" envDefault:"128Mi" min:"0" doc:"Memory kept for the host, and left out of the Node's allocatable."`
	Eviction       evict.Thresholds
}

// Complete implements provider.Completer.
func (s *Settings) Complete(agent provider.AgentSettings, loader *setting.Loader) {
	s.Network.Routes = agent.RoutesGate
	s.Network.MaxPods = agent.MaxPods
	s.DNS.ClusterDomain = agent.ClusterDomain
	if agent.Resetting {
		s.Supervisor.StartKeeper = new(true) // its unit may be stopped or gone
	}
	if agent.RoutesGate && !bool(s.Network.Bridge) && !loader.Failed("VKUBELET_POD_NETWORK") {
		loader.Refuse("VKUBELET_FEATURE_GATES", "Routes needs VKUBELET_POD_NETWORK=bridge, as a network add-on keeps routes of its own")
	}
	s.Images.Complete(loader)
	if !awaitsUplink(string(s.DNS.ResolvConfPath)) {
		loader.ReadFile("VKUBELET_RESOLV_CONF", s.DNS.ResolvConfPath)
	}
	if slices.ContainsFunc(s.Network.BinDirs, func(dir string) bool { return strings.Contains(dir, ",") }) {
		loader.Refuse("VKUBELET_CNI_BIN_DIR", "it has a comma")
	}
}

// awaitsUplink reports whether a resolv.conf is missing as a network manager's is until the
// uplink has come up: it lies under /run, or is a dangling link. That must not stop the agent.
func awaitsUplink(path string) bool {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_, err := os.Readlink(path)
	return err == nil || strings.HasPrefix(path, "/run/") || strings.HasPrefix(path, "/var/run/")
}

// EvictsBelow implements provider.DiskEvictor.
func (s *Settings) EvictsBelow(diskSize uint64) (uint64, string) {
	return uint64(s.Eviction.Disk(int64(diskSize))), "VKUBELET_EVICTION_DISK"
}

// InspectRoutes implements provider.RouteInspector.
func (*Settings) InspectRoutes(topology provider.Topology) (provider.Routing, error) {
	return routes.Inspect(topology)
}

// reserved is the CPU and memory that pods cannot have.
func (s *Settings) reserved() v1.ResourceList {
	return v1.ResourceList{
		v1.ResourceCPU:    *resource.NewMilliQuantity(int64(s.ReservedCPU), resource.DecimalSI),
		v1.ResourceMemory: *resource.NewQuantity(int64(s.ReservedMemory), resource.BinarySI),
	}
}

// Sysctls are names of sysctls, spelt with dots. A final * matches any ending.
type Sysctls []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Sysctls) UnmarshalText(text []byte) (err error) {
	pattern := regexp.MustCompile(`^[a-z0-9][-_a-z0-9./]*\*?$`)
	*s, err = setting.ParseList(text, func(item string) (string, error) {
		if !pattern.MatchString(item) {
			return "", errors.New("is not the name of a sysctl")
		}
		if namespace, _, _ := sysctl.GetNamespace(item); namespace == sysctl.UnknownNamespace {
			return "", errors.New("would change the whole host, as it is not known to be namespaced")
		}
		return sysctl.NormalizeName(item), nil
	})
	return err
}

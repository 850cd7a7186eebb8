package container

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/component-helpers/node/util/sysctl"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/dns"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/container/routes"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Settings are the container provider's variables.
type Settings struct {
	Supervisor supervisor.Settings `section:"The container and process providers"`

	Runtime       string       `section:"The container provider" env:"VKUBELET_OCI_RUNTIME" default:"crun, else runc, from PATH; runc where the cgroup layout is hybrid" allowed:"the name or path of a program" doc:"The OCI runtime that starts containers."`
	LogDir        setting.Path `env:"VKUBELET_POD_LOG_DIR" envDefault:"/var/log/pods" allowed:"the path of a folder" doc:"Where containers' logs are kept, in the kubelet's layout. Links to them go in the folder named containers beside it."`
	SeccompDir    setting.Path `env:"VKUBELET_SECCOMP_DIR" envDefault:"/var/lib/kubelet/seccomp" allowed:"the path of a folder" doc:"Where seccomp profiles of type Localhost are found."`
	UnsafeSysctls Sysctls      `env:"VKUBELET_ALLOWED_UNSAFE_SYSCTLS" allowed:"names joined by commas, each of which may end in *, such as net.core.somaxconn,kernel.msg*" doc:"The sysctls that pods may set besides the safe ones. Each must belong to a pod's network or IPC namespace."`

	PodNetwork string            `section:"The container provider's network" env:"VKUBELET_POD_NETWORK" envDefault:"cni" oneof:"cni,bridge" doc:"cni waits for the cluster's network add-on, and runs only host-network pods until then; bridge makes a network of its own on the Node's pod CIDR."`
	CNIBinDirs setting.PathList  `env:"VKUBELET_CNI_BIN_DIR" default:"/opt/cni/bin, /usr/lib/cni and /usr/libexec/cni" allowed:"the path of a folder, or several joined by colons" doc:"Where the CNI plugins are."`
	CNIConfDir setting.Path      `env:"VKUBELET_CNI_CONF_DIR" envDefault:"/etc/cni/net.d" allowed:"the path of a folder" doc:"Where the network add-on puts its configuration."`
	ClusterDNS setting.Addresses `env:"VKUBELET_CLUSTER_DNS" default:"the addresses of the Service kube-dns in kube-system, or else of the one there with the label k8s-app=kube-dns" allowed:"IPv4 or IPv6 addresses joined by commas" doc:"The name servers of pods with the ClusterFirst DNS policy."`
	ResolvConf setting.Path      `env:"VKUBELET_RESOLV_CONF" default:"/etc/resolv.conf, or systemd-resolved's list of servers where that names only its stub" allowed:"the path of a file" doc:"The host's resolver settings, which pods inherit."`

	DockerConfig        setting.Path       `section:"The container provider's images" env:"VKUBELET_DOCKER_CONFIG" default:"config.json in DOCKER_CONFIG, else in ~/.docker" allowed:"the path of a Docker config file" doc:"Registry credentials for every pod, besides its own imagePullSecrets."`
	RegistryCAFile      setting.Path       `env:"VKUBELET_REGISTRY_CA" allowed:"the path of a file of PEM certificates" doc:"Authorities trusted for registries, besides the host's."`
	RegistryMirrors     setting.Mirrors    `env:"VKUBELET_REGISTRY_MIRRORS" allowed:"registry=URL pairs joined by commas, such as docker.io=https://mirror.example.com" doc:"Mirrors to try, in order, before a registry. Name a registry again to give it another."`
	PlainHTTPRegistries setting.Registries `env:"VKUBELET_PLAIN_HTTP_REGISTRIES" allowed:"host or host:port, joined by commas" doc:"Registries that may be reached without TLS, as those on loopback always may."`
	ImageMaxSize        setting.Bytes      `env:"VKUBELET_IMAGE_MAX_SIZE" envDefault:"100Gi" min:"0" doc:"The largest image that is pulled, both as downloaded and unpacked; 0 sets no limit."`

	ReservedCPU        setting.MilliCPU `section:"The container provider's resources" env:"VKUBELET_RESERVED_CPU" envDefault:"100m" allowed:"cores such as 1 or 0.5, thousandths such as 500m, or 0" doc:"CPU kept for the host, and left out of the Node's allocatable."`
	ReservedMemory     setting.Bytes    `env:"VKUBELET_RESERVED_MEMORY" envDefault:"128Mi" min:"0" doc:"Memory kept for the host, and left out of the Node's allocatable."`
	EvictionMemory     setting.Bytes    `env:"VKUBELET_EVICTION_MEMORY" envDefault:"100Mi" min:"0" doc:"With less memory available, the Node has MemoryPressure and pods are evicted; 0 turns this off."`
	EvictionDisk       DiskShare        `env:"VKUBELET_EVICTION_DISK" envDefault:"10%" allowed:"a whole percentage below 100%, or a size such as 2Gi" doc:"With less free on the state directory's disk, the Node has DiskPressure; unused images and ended containers' logs are removed, and then pods are evicted. Image pulls stay above it. 0 turns this off."`
	EvictionTransition time.Duration    `env:"VKUBELET_EVICTION_TRANSITION" envDefault:"5m" min:"0" doc:"How long a pressure condition stays after the shortage has ended."`

	// Complete fills in the rest.
	agent      provider.AgentSettings
	registryCA []byte
}

// bridgeNetwork is the PodNetwork that the provider makes itself.
const bridgeNetwork = "bridge"

// Complete implements provider.Completer.
func (s *Settings) Complete(agent provider.AgentSettings, loader *setting.Loader) {
	s.agent = agent
	if agent.Resetting {
		s.Supervisor.StartKeeper = true // its unit may be stopped or gone
	}
	if agent.RoutesGate && s.PodNetwork != bridgeNetwork && !loader.Failed("VKUBELET_POD_NETWORK") {
		loader.Refuse("VKUBELET_FEATURE_GATES", "Routes needs VKUBELET_POD_NETWORK=bridge, as a network add-on keeps routes of its own")
	}
	s.registryCA = loader.ReadAuthorities("VKUBELET_REGISTRY_CA", s.RegistryCAFile)
	loader.ReadFile("VKUBELET_RESOLV_CONF", s.ResolvConf)
	if slices.ContainsFunc(s.CNIBinDirs, func(dir string) bool { return strings.Contains(dir, ",") }) {
		loader.Refuse("VKUBELET_CNI_BIN_DIR", "it has a comma")
	}
	// Only a file that the operator names has to exist.
	loader.ReadFile("VKUBELET_DOCKER_CONFIG", s.DockerConfig)
	if s.DockerConfig == "" {
		s.DockerConfig = defaultDockerConfig(loader.Getenv("DOCKER_CONFIG"), loader.Getenv("HOME"))
	}
}

func defaultDockerConfig(dir, home string) setting.Path {
	if home == "" && os.Geteuid() == 0 {
		home = "/root" // systemd sets no HOME for a unit without User=
	}
	switch {
	case dir != "":
		return setting.Path(filepath.Join(dir, "config.json"))
	case home != "":
		return setting.Path(filepath.Join(home, ".docker", "config.json"))
	}
	return ""
}

// Open implements provider.Settings.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	return Opener(s.options())(ctx, host)
}

// CheckHost implements provider.HostChecker.
func (s *Settings) CheckHost() error { return s.options().Check() }

// EvictsBelow implements provider.DiskEvictor.
func (s *Settings) EvictsBelow(diskSize uint64) (uint64, string) {
	return uint64(s.EvictionDisk.Size) + diskSize/100*uint64(s.EvictionDisk.Percent), "VKUBELET_EVICTION_DISK"
}

// InspectRoutes implements provider.RouteInspector.
func (*Settings) InspectRoutes(topology provider.Topology) (provider.Routing, error) {
	return routes.Inspect(topology)
}

func (s *Settings) options() Options {
	var mirrors []image.Mirror
	for _, mirror := range s.RegistryMirrors {
		mirrors = append(mirrors, image.Mirror(mirror))
	}
	return Options{
		Runtime:       s.Runtime,
		LogDir:        string(s.LogDir),
		SeccompDir:    string(s.SeccompDir),
		UnsafeSysctls: s.UnsafeSysctls,
		Reserved: v1.ResourceList{
			v1.ResourceCPU:    *resource.NewMilliQuantity(int64(s.ReservedCPU), resource.DecimalSI),
			v1.ResourceMemory: *resource.NewQuantity(int64(s.ReservedMemory), resource.BinarySI),
		},
		PodPIDs: int64(s.Supervisor.PodMaxPIDs),
		Images: image.Options{
			DockerConfig: string(s.DockerConfig), CAs: s.registryCA, Mirrors: mirrors,
			PlainHTTP: s.PlainHTTPRegistries, MaxSize: int64(s.ImageMaxSize),
		},
		Network: network.Options{
			Bridge: s.PodNetwork == bridgeNetwork, Routes: s.agent.RoutesGate, MaxPods: s.agent.MaxPods,
			BinDirs: s.CNIBinDirs, ConfDir: string(s.CNIConfDir),
		},
		DNS: dns.Options{ClusterDomain: s.agent.ClusterDomain, ResolvConfPath: string(s.ResolvConf), ClusterDNS: s.ClusterDNS},
		Eviction: evict.Thresholds{
			MemoryBytes: int64(s.EvictionMemory),
			DiskPercent: s.EvictionDisk.Percent,
			DiskBytes:   int64(s.EvictionDisk.Size),
			Transition:  s.EvictionTransition,
		},
		Supervisor: s.Supervisor.Options(),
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

// DiskShare is part of a disk: a size, or a percentage of the whole.
type DiskShare struct {
	Size    setting.Bytes
	Percent int
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *DiskShare) UnmarshalText(text []byte) (err error) {
	number, relative := strings.CutSuffix(string(text), "%")
	if !relative {
		if plain, err := strconv.ParseFloat(number, 64); err == nil && plain > 0 && plain < 100 {
			return errors.New("it needs a unit, as in " + number + "% or " + number + "Gi")
		}
		return s.Size.UnmarshalText(text)
	}
	if number = strings.TrimSpace(number); !regexp.MustCompile(`^\d{1,2}$`).MatchString(number) {
		return errors.New("not a whole percentage below 100")
	}
	s.Percent, err = strconv.Atoi(number)
	return err
}

func (s DiskShare) String() string {
	if s.Percent != 0 {
		return strconv.Itoa(s.Percent) + "%"
	}
	return s.Size.String()
}

//go:build linux

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/dns"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// Options are what the job has made for its pod.
type Options struct {
	Site   spool.Site
	Job    spool.JobDir
	PodIPs []string
	// MemoryDir and ScratchDir exist, and are the job's own. The sandbox mounts hostPaths below
	// MemoryDir, so only a process outside the pod's mount namespace may remove that.
	MemoryDir, ScratchDir string
	// TempDir is the real path of the folder in which the job has made those two, and JobID is Slurm's.
	TempDir, JobID string
	// ResolvConf is the path of the resolver settings that the pod inherits. Empty means the compute node's.
	ResolvConf string
	// ClusterDNS is empty if the pod cannot resolve the names of Services.
	ClusterDNS []string
	Log        *slog.Logger
	// Event, if set, records a warning about the pod.
	Event func(provider.Event)
}

// Sandbox is that of the job's one pod. It is a supervisor.Sandboxer and VolumePreparer.
type Sandbox struct {
	options Options
	// memory is a tmpfs, and disk counts as the pod's ephemeral storage.
	memory, disk string
	nodeMemory   int64
	allowed      *hostpath.Allowed
	calls        mount.Calls
	started      atomic.Bool

	// mu guards the making of the folders, which each volume's goroutine asks for.
	mu   sync.Mutex
	made bool
}

// Open makes nothing yet, as the size of the tmpfs depends on the pod.
func Open(options Options) (*Sandbox, error) {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, os.NewSyscallError("sysinfo", err)
	}
	return &Sandbox{
		options:    options,
		memory:     filepath.Join(options.MemoryDir, "sandbox"),
		disk:       filepath.Join(options.ScratchDir, "pod"),
		nodeMemory: int64(system.Totalram) * int64(system.Unit),
		allowed:    hostpath.Resolve(options.Site.AllowedHostPaths),
	}, nil
}

func (s *Sandbox) shm() string { return filepath.Join(s.memory, "shm") }

// etc is on disk, as containers can write to its files.
func (s *Sandbox) etc(name string) string { return filepath.Join(s.disk, "etc", name) }

func (s *Sandbox) makeFolders(pod *v1.Pod) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.made = true
	if err := mount.EnsurePodTmpfs(s.memory, pod, s.nodeMemory); err != nil {
		return err
	}
	if err := os.MkdirAll(s.disk, 0o700); err != nil {
		return err
	}
	// A project's scratch folder hands down its group, which the pod's user namespace lacks.
	return errors.Join(os.Chown(s.disk, -1, os.Getegid()), os.Chmod(s.disk, 0o700), os.MkdirAll(s.etc(""), 0o700))
}

// StartSandbox implements supervisor.Sandboxer. The job has made the namespaces.
func (s *Sandbox) StartSandbox(_ context.Context, pod *v1.Pod, _ provider.Inputs) ([]string, error) {
	if err := s.makeFolders(pod); err != nil {
		return nil, err
	}
	if err := errors.Join(mount.EnsureSharedMemory(s.shm()), s.setNames(pod), s.setSysctls(pod)); err != nil {
		return nil, err
	}
	s.started.Store(true)
	return s.options.PodIPs, nil
}

func (s *Sandbox) setNames(pod *v1.Pod) error {
	names := dns.Options{ResolvConfPath: setting.Path(s.options.ResolvConf), ClusterDomain: s.options.Site.ClusterDomain}
	hostname, err := names.Hostname(pod)
	if err != nil {
		return err
	}
	hosts, err := names.Hosts(pod, s.options.PodIPs)
	if err != nil {
		return err
	}
	resolver, warnings, err := names.ResolvConf(pod, s.options.ClusterDNS)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		// Without the gateway, nearly every pod would get this one.
		if warning.Reason != dns.ReasonMissingClusterDNS && s.options.Event != nil {
			s.options.Event(provider.Event{Pod: pod, Warning: true, Reason: warning.Reason, Message: warning.Message})
		}
	}
	return errors.Join(
		os.NewSyscallError("sethostname", unix.Sethostname([]byte(hostname))),
		mount.WriteFile(s.etc("hostname"), fmt.Appendln(nil, hostname), 0o644),
		mount.WriteFile(s.etc("hosts"), hosts, 0o644),
		mount.WriteFile(s.etc("resolv.conf"), resolver, 0o644),
	)
}

// HasSandbox implements supervisor.Sandboxer.
func (s *Sandbox) HasSandbox(*v1.Pod) bool { return s.started.Load() }

// Addresses implements supervisor.Sandboxer.
func (s *Sandbox) Addresses(*v1.Pod) []string { return s.options.PodIPs }

// Sandboxes implements supervisor.Sandboxer.
func (s *Sandbox) Sandboxes() ([]types.UID, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.made {
		return nil, nil
	}
	return []types.UID{s.options.Job.UID()}, nil
}

// StopSandbox implements supervisor.Sandboxer. It ends no process.
func (s *Sandbox) StopSandbox(ctx context.Context, _ types.UID) error {
	s.started.Store(false)
	err := s.calls.Run(ctx, s.disk, mount.RemovalTimeout, func(context.Context, func()) error { return mount.Remove(s.memory, s.disk) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.made = s.made && err != nil
	return err
}

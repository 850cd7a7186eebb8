//go:build linux

package evict

import (
	"context"
	"log/slog"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Options connect a Manager to the node. All but Thresholds are required.
type Options struct {
	Thresholds Thresholds
	// Measure returns what it could measure even with an error. See MeasureHost.
	Measure func() (Supplies, error)
	Pods    Pods
	Meter   Meter
	Folders Folders
	// Collect removes unused images until it has freed the bytes or none is left.
	Collect func(ctx context.Context, bytes int64) (freed int64, err error)
	// Pulling returns what the pulls in flight have taken of the disk.
	Pulling   func() (bytes, inodes int64)
	RemoveLog func(supervisor.DeadLog) error
	// Changed is called when Pressure has a new answer.
	Changed func()
	Log     *slog.Logger
}

// Pods is the supervisor.
type Pods interface {
	Active() []supervisor.ActivePod
	DeadLogs() []supervisor.DeadLog
	Evict(uid types.UID, why supervisor.Eviction)
}

// Meter reads the pods' cgroups. What it cannot measure counts as using nothing.
type Meter interface {
	Usage(pod *v1.Pod, id string) (supervisor.Usage, error)
	PodWorkingSet(pod *v1.Pod) (int64, error)
	PIDs(pod *v1.Pod, id string) ([]string, error)
}

// Folders say where pods write. Only Disk needs to exist.
type Folders struct {
	// Disk is on the file system that Measure reports.
	Disk string
	// Sandbox holds the pod's emptyDirs, and any other files that its containers share.
	Sandbox  func(uid types.UID) string
	EmptyDir func(uid types.UID, volume string) string
	// Tmpfs holds the pod's Secrets. The agent writes them, so the pod's cgroup does not count them.
	Tmpfs func(uid types.UID) string
	// Logs holds a folder for each container, by name.
	Logs func(pod *v1.Pod) string
	// Writable is the top layer of a container's root.
	Writable func(id string) string
}

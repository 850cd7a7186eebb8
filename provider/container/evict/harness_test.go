//go:build linux

package evict

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

func TestMain(m *testing.M) { os.Exit(isolate.Main(m)) }

const mi = 1 << 20

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fill(t *testing.T, path string, size int) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, make([]byte, size), 0o644))
}

func one(name v1.ResourceName, quantity string) v1.ResourceList {
	return v1.ResourceList{name: resource.MustParse(quantity)}
}

// node is a model of a machine: an evicted pod takes three seconds to go, and then gives its memory back.
type node struct {
	t       *testing.T
	dir     string
	manager *Manager

	sync.Mutex
	supplies Supplies
	pods     []supervisor.ActivePod
	memory   map[types.UID]int64
	// images is the size of the unused ones.
	images   int64
	pulling  int64
	deadLogs []supervisor.DeadLog
	// stuck is a pod that never goes.
	stuck    types.UID
	evicted  []types.UID
	messages []string
	changes  int
}

// onNode runs a Manager with the default thresholds, on a node that has half of everything free.
func onNode(t *testing.T, test func(*testing.T, *node)) {
	synctest.Test(t, func(t *testing.T) {
		big, many := Supply{500 * mi, 1000 * mi}, Supply{500, 1000}
		n := &node{t: t, dir: t.TempDir(), supplies: Supplies{big, big, many}, memory: map[types.UID]int64{}}
		n.manager = New(Options{
			Thresholds: Thresholds{MemoryBytes: 100 * mi, DiskFree: DiskShare{Percent: 10}, Transition: 5 * time.Minute},
			Measure: func() (s Supplies, _ error) {
				n.do(func() { s = n.supplies })
				return s, nil
			},
			Pods:  n,
			Meter: n,
			Folders: Folders{
				Disk:     n.dir,
				Sandbox:  func(uid types.UID) string { return filepath.Join(n.dir, "pods", string(uid)) },
				EmptyDir: func(uid types.UID, volume string) string { return filepath.Join(n.dir, "pods", string(uid), volume) },
				Tmpfs:    func(uid types.UID) string { return filepath.Join(n.dir, "run", string(uid)) },
				Logs:     func(pod *v1.Pod) string { return filepath.Join(n.dir, "logs", string(pod.UID)) },
				Writable: func(id string) string { return filepath.Join(n.dir, "layers", id) },
			},
			Collect: func(_ context.Context, bytes int64) (freed int64, _ error) {
				n.do(func() {
					freed = min(bytes, n.images)
					n.images -= freed
					n.supplies.Disk.Available += freed
				})
				return freed, nil
			},
			Pulling: func() (bytes, inodes int64) {
				n.do(func() { bytes = n.pulling })
				return bytes, 0
			},
			RemoveLog: func(log supervisor.DeadLog) error {
				size, err := crilog.Size(log.Path)
				n.do(func() { n.supplies.Disk.Available += size })
				return errors.Join(err, crilog.Remove(log.Path))
			},
			Changed: func() { n.do(func() { n.changes++ }) },
			Log:     slog.New(slog.DiscardHandler),
		})
		go func() { _ = n.manager.Run(t.Context()) }()
		// The test then acts between the Manager's timers, never at the same instant.
		time.Sleep(time.Millisecond)
		test(t, n)
	})
}

func (n *node) do(f func()) {
	n.Lock()
	defer n.Unlock()
	f()
}

// add starts a pod whose containers are named a, b and so on, with IDs such as "uid-a".
func (n *node) add(uid types.UID, priority int32, memory int64, containers ...v1.ResourceRequirements) *v1.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{Priority: &priority, Containers: make([]v1.Container, max(len(containers), 1))}}
	pod.UID = uid
	active := supervisor.ActivePod{Pod: pod}
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		if c.Name = string(rune('a' + i)); i < len(containers) {
			c.Resources = containers[i]
		}
		active.Containers = append(active.Containers, supervisor.Container{Pod: pod, Spec: c, ID: string(uid) + "-" + c.Name})
	}
	n.do(func() { n.pods, n.memory[uid] = append(n.pods, active), memory })
	return pod
}

func (n *node) write(path string, size int) { fill(n.t, filepath.Join(n.dir, path), size) }

func (n *node) Active() (pods []supervisor.ActivePod) {
	n.do(func() { pods = slices.Clone(n.pods) })
	return pods
}

func (n *node) DeadLogs() (logs []supervisor.DeadLog) {
	n.do(func() { logs = slices.Clone(n.deadLogs) })
	return logs
}

func (n *node) addDeadLog(name string, size int, podFinished bool) {
	n.write("logs/dead/"+name, size)
	n.do(func() {
		n.deadLogs = append(n.deadLogs, supervisor.DeadLog{Path: filepath.Join(n.dir, "logs/dead", name), PodFinished: podFinished})
	})
}

func (n *node) expectDeadLogs(want ...string) {
	n.t.Helper()
	entries, err := os.ReadDir(filepath.Join(n.dir, "logs/dead"))
	must(n.t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if diff := cmp.Diff(want, got); diff != "" {
		n.t.Errorf("logs that are left:\n%s", diff)
	}
}

func (n *node) Evict(uid types.UID, why supervisor.Eviction) {
	message := why.Message
	n.do(func() { n.evicted, n.messages = append(n.evicted, uid), append(n.messages, message) })
	time.AfterFunc(3*time.Second-time.Microsecond, func() {
		n.do(func() {
			if uid != n.stuck {
				n.pods = slices.DeleteFunc(n.pods, func(p supervisor.ActivePod) bool { return p.Pod.UID == uid })
				n.supplies.Memory.Available += n.memory[uid]
			}
		})
	})
}

func (n *node) PodWorkingSet(pod *v1.Pod) (used int64, _ error) {
	n.do(func() { used = n.memory[pod.UID] })
	return used, nil
}

func (n *node) PIDs(*v1.Pod, string) ([]string, error) { return nil, nil }

func (n *node) Usage(pod *v1.Pod, _ string) (supervisor.Usage, error) {
	used, err := n.PodWorkingSet(pod)
	return supervisor.Usage{WorkingSetBytes: uint64(used)}, err
}

// after lets time pass, and checks all the evictions so far.
func (n *node) after(d time.Duration, want ...types.UID) {
	n.t.Helper()
	time.Sleep(d)
	n.Lock()
	defer n.Unlock()
	if diff := cmp.Diff(want, n.evicted); diff != "" {
		n.t.Fatalf("evicted pods:\n%s", diff)
	}
}

func (n *node) expectMessages(want ...string) {
	n.t.Helper()
	n.Lock()
	defer n.Unlock()
	if diff := cmp.Diff(want, n.messages); diff != "" {
		n.t.Errorf("messages:\n%s", diff)
	}
}

func (n *node) expectPressure(memory, disk bool) {
	n.t.Helper()
	if m, d := n.manager.Pressure(); (m != nil) != memory || (d != nil) != disk {
		n.t.Errorf("pressure: got memory %v, disk %v, want %v, %v", m, d, memory, disk)
	}
}

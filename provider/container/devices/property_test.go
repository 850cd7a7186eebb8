package devices

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"pgregory.net/rapid"

	"github.com/vkubelet/vkubelet/provider/container/devices/devicetest"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// model knows only what running containers were given.
type model struct {
	*rig
	plugin  *devicetest.Plugin
	figures string
	failing atomic.Bool
	added   int
	running map[types.UID]map[string]string
}

func TestNoDeviceGoesToTwoPods(t *testing.T) {
	// Each story takes many writes to disk. -rapid.seed and -rapid.checks try others.
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		must(t, errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "20")))
	}
	rapid.Check(t, func(t *rapid.T) {
		m := &model{rig: newRig(t), running: map[types.UID]map[string]string{}, figures: "5 of 5"}
		m.plugin = m.serve(&devicetest.Plugin{
			Resource: gpu,
			Prefer:   func(*pluginapi.ContainerPreferredAllocationRequest) []string { return []string{"c", "c", "a"} },
			Allocate: func(_ context.Context, ids []string) (responses, error) {
				if m.failing.Load() {
					return nil, errors.New("busy")
				}
				return devicetest.Response(ids), nil
			},
		}, "a", "b", "c", "d", "e")
		t.Repeat(map[string]func(*rapid.T){
			"add": m.addPod, "start": m.startAll, "start again": m.startAll, "end": m.endPod,
			"health": m.changeHealth, "crash": m.crash, "": m.check,
		})

		// Nothing has leaked.
		for _, pod := range m.sortedPods() {
			m.end(pod)
		}
		m.failing.Store(false)
		m.serve(m.plugin, "a", "b", "c", "d", "e", "f")
		equal(t, "the last pod's devices", m.run(m.add("last", 6)), "a,b,c,d,e,f")
	})
}

func (m *model) sortedPods() (pods []*v1.Pod) {
	for _, uid := range slices.Sorted(maps.Keys(m.known)) {
		pods = append(pods, m.known[uid])
	}
	return pods
}

func (m *model) addPod(t *rapid.T) {
	count := rapid.Int64Range(0, 2)
	var init []v1.Container
	for i, isSidecar := range rapid.SliceOfN(rapid.Bool(), 0, 2).Draw(t, "sidecars") {
		init = append(init, asking("init"+strconv.Itoa(i), gpu, count.Draw(t, "count")))
		if isSidecar {
			init[i] = sidecar(init[i])
		}
	}
	m.added++
	m.add("pod"+strconv.Itoa(m.added), count.Draw(t, "count"), init...)
}

// startAll starts the waiting pods side by side. A failing plugin leaves them between the record and the response.
func (m *model) startAll(t *rapid.T) {
	m.failing.Store(rapid.IntRange(0, 3).Draw(t, "failing") == 3)
	var starts sync.WaitGroup
	for _, pod := range m.sortedPods() {
		if m.running[pod.UID] == nil {
			starts.Go(func() { _ = m.start(pod) })
		}
	}
	starts.Wait()
	m.failing.Store(false)
}

func (m *model) endPod(t *rapid.T) {
	if len(m.known) == 0 {
		t.Skip()
	}
	pod := rapid.SampledFrom(slices.Sorted(maps.Keys(m.known))).Draw(t, "pod")
	m.end(m.known[pod])
	delete(m.running, pod)
}

func (m *model) changeHealth(t *rapid.T) {
	ids := rapid.Permutation([]string{"a", "b", "c", "d", "e"}).Draw(t, "ids")
	healthy := rapid.IntRange(1, len(ids)).Draw(t, "healthy")
	m.plugin.Stop()
	m.await(gpu, "0 of 5")
	m.plugin.SetDevices(devicetest.Healthy(ids[:healthy]...), devicetest.Unhealthy(ids[healthy:]...))
	m.figures = fmt.Sprintf("%d of 5", healthy)
	m.connect(m.plugin, m.figures)
}

func (m *model) crash(t *rapid.T) {
	m.stop()
	for _, pod := range m.sortedPods() {
		paths := []string{m.store.disk.Path(pod.UID), m.store.memory.Path(pod.UID)}
		if i := rapid.IntRange(0, 3).Draw(t, "damaged copy"); i < len(paths) && exists(paths[0]) && exists(paths[1]) {
			must(t, os.WriteFile(paths[i], []byte("{}"), 0o600))
		}
	}
	if rapid.Bool().Draw(t, "reboot") {
		clear(m.running)
		m.reboot()
	} else {
		m.restart()
	}
	m.connect(m.plugin, m.figures)
}

// check restarts each container of the started pods.
func (m *model) check(t *rapid.T) {
	owners := map[string]types.UID{}
	for _, pod := range m.sortedPods() {
		if !m.started[pod.UID] {
			continue
		}
		given, inUse := map[string]string{}, map[string]string{}
		for i, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			given[container.Name] = m.given(pod, container.Name)
			ids := strings.FieldsFunc(given[container.Name], func(c rune) bool { return c == ',' })
			equal(t, "the number of devices", int64(len(slices.Compact(ids))), container.Resources.Limits.Name(gpu, "").Value())
			for _, id := range ids {
				if owner, taken := owners[id]; taken && owner != pod.UID || inUse[id] != "" {
					t.Fatalf("%s/%s was given %s, which %s/%s has", pod.UID, container.Name, id, owner, inUse[id])
				}
				owners[id] = pod.UID
				if i >= len(pod.Spec.InitContainers) || podspec.IsSidecar(&container) {
					inUse[id] = container.Name
				}
			}
		}
		if before := m.running[pod.UID]; before != nil {
			equal(t, "the devices of the running "+string(pod.UID), given, before)
		}
		m.running[pod.UID] = given
	}
}

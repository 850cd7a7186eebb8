package supervisor

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
	"github.com/vkubelet/vkubelet/provider/supervisor/timing"
)

// podMetrics is what a scrape reads of a pod that has not finished. It has a lock of its own,
// as a hung runtime holds up the worker's. That is taken after the worker's, never before.
type podMetrics struct {
	mu      sync.Mutex
	probes  []*provider.ProbeStats
	volumes []*volumeMetric
}

// dropIfFinished is called with the worker locked.
func (m *podMetrics) dropIfFinished(c *podCheckpoint) {
	if c.Finished {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.probes, m.volumes = nil, nil
	}
}

// probeCounter returns a probe.Watch's Tried, whose counts go on from the container's earlier runs.
func (m *podMetrics) probeCounter(pod *v1.Pod, key probeKey) func(probe.Result, time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := slices.IndexFunc(m.probes, func(p *provider.ProbeStats) bool { return p.Container == key.container && p.Type == string(key.kind) })
	if i < 0 {
		i = len(m.probes)
		m.probes = append(m.probes, &provider.ProbeStats{Pod: referenceTo(pod), Container: key.container, Type: string(key.kind)})
	}
	counts := m.probes[i]
	return func(result probe.Result, took time.Duration) {
		m.mu.Lock()
		defer m.mu.Unlock()
		switch result {
		case probe.Successful:
			counts.Successful.Observe(took)
		case probe.Failed:
			counts.Failed++
		case probe.Unknown:
			counts.Unknown++
		}
	}
}

// Probes implements provider.ProbeReader.
func (s *Supervisor) Probes() []provider.ProbeStats {
	var all []provider.ProbeStats
	for _, w := range s.allWorkers() {
		w.metrics.mu.Lock()
		for _, counts := range w.metrics.probes {
			all = append(all, *counts)
		}
		w.metrics.mu.Unlock()
	}
	return all
}

// volumeMetric is a volume that a container mounts. podMetrics.mu guards it.
type volumeMetric struct {
	name, plugin string
	mounted      bool
}

// unknownPlugin is the kubelet's word for it. It stands for a claim that has not been read.
const unknownPlugin = "N/A"

// pluginOf names the kubelet's plugin for a volume.
func pluginOf(volume *v1.Volume) string {
	switch {
	case volume.ConfigMap != nil:
		return "kubernetes.io/configmap"
	case volume.Secret != nil:
		return "kubernetes.io/secret"
	case volume.Projected != nil:
		return "kubernetes.io/projected"
	case volume.DownwardAPI != nil:
		return "kubernetes.io/downward-api"
	case volume.EmptyDir != nil:
		return "kubernetes.io/empty-dir"
	case volume.HostPath != nil:
		return "kubernetes.io/host-path"
	case volume.Image != nil:
		return "kubernetes.io/image"
	case volume.CSI != nil:
		return "kubernetes.io/csi:" + volume.CSI.Driver
	}
	return unknownPlugin
}

func pluginOfPersistent(volume *v1.PersistentVolume) string {
	switch {
	case volume.Spec.CSI != nil:
		return "kubernetes.io/csi:" + volume.Spec.CSI.Driver
	case volume.Spec.Local != nil:
		return "kubernetes.io/local-volume"
	case volume.Spec.HostPath != nil:
		return "kubernetes.io/host-path"
	}
	return unknownPlugin
}

// wantVolumes is called with the worker locked, before its volumes are mounted.
func (w *podWorker) wantVolumes() {
	c, m := w.checkpoint, &w.metrics
	m.mu.Lock()
	defer m.mu.Unlock()
	adopted, mounted := m.volumes == nil && c.Sandbox.Mounted, mountedVolumes(c.Pod)
	for i := range c.Pod.Spec.Volumes {
		if spec := &c.Pod.Spec.Volumes[i]; mounted.Has(spec.Name) && m.volume(spec.Name) == nil {
			m.volumes = append(m.volumes, &volumeMetric{spec.Name, cmp.Or(c.ClaimPlugins[spec.Name], pluginOf(spec)), adopted})
		}
	}
}

func (m *podMetrics) volume(name string) *volumeMetric {
	if i := slices.IndexFunc(m.volumes, func(v *volumeMetric) bool { return v.name == name }); i >= 0 {
		return m.volumes[i]
	}
	return nil
}

// mountAndMeasure is mountVolume, for one that wantVolumes has seen.
func (w *podWorker) mountAndMeasure(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (absent []string, err error) {
	if spec.PersistentVolumeClaim != nil || spec.Ephemeral != nil {
		in = claimWatcher{in, w}
	}
	began := time.Now()
	absent, err = w.supervisor.mountVolume(ctx, pod, spec, in)
	w.metrics.mu.Lock()
	defer w.metrics.mu.Unlock()
	if volume := w.metrics.volume(spec.Name); volume != nil && ctx.Err() == nil {
		volume.mounted = volume.mounted || err == nil
		timing.RecordMount(ctx, volume.plugin, began, err)
	}
	return absent, err
}

// claimWatcher learns a claim's plugin from the runtime's own request, which saves two more to the API server.
type claimWatcher struct {
	provider.Inputs
	worker *podWorker
}

func (c claimWatcher) Claim(ctx context.Context, spec *v1.Volume) (*v1.PersistentVolume, error) {
	bound, err := c.Inputs.Claim(ctx, spec)
	if err != nil {
		return nil, err
	}
	w, plugin := c.worker, pluginOfPersistent(bound)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.checkpoint.ClaimPlugins == nil {
		w.checkpoint.ClaimPlugins = map[string]string{}
	}
	w.checkpoint.ClaimPlugins[spec.Name] = plugin
	w.dirty = true
	w.metrics.mu.Lock()
	defer w.metrics.mu.Unlock()
	if volume := w.metrics.volume(spec.Name); volume != nil {
		volume.plugin = plugin
	}
	return bound, nil
}

// publishMetrics lasts until stop is called.
func (s *Supervisor) publishMetrics(ctx context.Context) (stop func(), err error) {
	// A rate misses the first eviction of a series that did not exist before it.
	for _, signal := range []EvictionSignal{SignalMemory, SignalDisk, SignalInodes, SignalTmpfs, SignalEmptyDirLimit, SignalPodLimit, SignalContainerLimit} {
		countEvictions(ctx, signal, 0)
	}
	meter := otel.Meter("kubelet")
	volumes, err := meter.Int64ObservableGauge("volume_manager_total_volumes", metric.WithDescription("Volumes that pods want, and those that are set up."))
	if err != nil {
		return nil, err
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for plugin, count := range s.countVolumes() {
			name := attribute.String("plugin_name", plugin)
			o.ObserveInt64(volumes, count.desired, metric.WithAttributes(name, attribute.String("state", "desired_state_of_world")))
			o.ObserveInt64(volumes, count.actual, metric.WithAttributes(name, attribute.String("state", "actual_state_of_world")))
		}
		return nil
	}, volumes)
	return func() { _ = registration.Unregister() }, err // The SDK's never fails.
}

type volumeCount struct{ desired, actual int64 }

// countVolumes counts by plugin.
func (s *Supervisor) countVolumes() map[string]volumeCount {
	counts := map[string]volumeCount{}
	for _, w := range s.allWorkers() {
		w.metrics.mu.Lock()
		for _, volume := range w.metrics.volumes {
			count := counts[volume.plugin]
			count.desired++
			if volume.mounted {
				count.actual++
			}
			counts[volume.plugin] = count
		}
		w.metrics.mu.Unlock()
	}
	return counts
}

func countEvictions(ctx context.Context, signal EvictionSignal, count int64) {
	evictions, err := otel.Meter("kubelet").Int64Counter("kubelet_evictions", metric.WithDescription("Pods that the node has evicted."))
	if err != nil {
		otel.Handle(err)
	}
	evictions.Add(ctx, count, metric.WithAttributes(attribute.String("eviction_signal", string(signal))))
}

// The methods below time the runtime's.

func (r *fullRuntime) StartSandbox(ctx context.Context, pod *v1.Pod, in provider.Inputs) ([]string, error) {
	began := time.Now()
	ips, err := r.Sandboxer.StartSandbox(ctx, pod, in)
	// The kubelet does not ask its runtime while the node has no network.
	if wait, ok := errors.AsType[*WaitError](err); ok && wait.Reason == ReasonNetworkNotReady {
		return ips, err
	}
	return ips, timing.RecordUserNamespace(ctx, pod, timing.RunSandbox, timing.RunSandbox.Record(ctx, began, err))
}

func (r *fullRuntime) StopSandbox(ctx context.Context, uid types.UID) error {
	return timed(ctx, timing.StopSandbox, func() error { return r.Sandboxer.StopSandbox(ctx, uid) })
}

func (r *fullRuntime) Resize(ctx context.Context, c Container) error {
	return timed(ctx, timing.UpdateContainer, func() error { return r.Resizer.Resize(ctx, c) })
}

func (r *fullRuntime) Signal(ctx context.Context, id string, signal syscall.Signal) error {
	return timed(ctx, timing.StopContainer, func() error { return r.Runtime.Signal(ctx, id, signal) })
}

func (r *fullRuntime) RemoveContainer(ctx context.Context, c Container) error {
	return timed(ctx, timing.RemoveContainer, func() error { return r.Cleaner.RemoveContainer(ctx, c) })
}

func timed(ctx context.Context, op timing.RuntimeOperation, do func() error) error {
	began := time.Now()
	return op.Record(ctx, began, do())
}

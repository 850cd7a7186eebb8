//go:build linux

package csi

import (
	"cmp"
	"context"
	"slices"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// maxStatsCalls bounds the calls that one driver gets at a time.
const maxStatsCalls = 4

// usage is what a driver last said of a publication.
type usage struct {
	// figures is nil if the last call gave none.
	figures *stats.FsStats
	askedAt time.Time
	// answered is nil unless a call is in flight, whose end closes it.
	answered chan struct{}
}

// Stats returns the figures of a pod's volumes, sorted by name. When some are old, it asks for those
// of all pods. So a whole scrape waits only once, and briefly, whatever the drivers do.
func (m *Manager) Stats(ctx context.Context, uid types.UID) []stats.VolumeStats {
	var pending []usage
	m.locked(func() {
		for _, p := range m.pods[uid] {
			if m.isDue(p) {
				m.measureAll()
			}
			if p.usage.answered != nil {
				pending = append(pending, p.usage)
			}
		}
	})
	for _, call := range pending {
		select {
		case <-call.answered:
		case <-time.After(time.Until(call.askedAt.Add(m.timing.statsWait))):
		case <-ctx.Done():
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	var all []stats.VolumeStats
	for _, p := range m.pods[uid] {
		if r := p.target.record; p.ready && p.usage.figures != nil {
			volume := stats.VolumeStats{Name: r.PodVolume, FsStats: *p.usage.figures}
			if r.Claim != "" {
				volume.PVCRef = &stats.PVCReference{Namespace: r.Namespace, Name: r.Claim}
			}
			all = append(all, volume)
		}
	}
	slices.SortFunc(all, func(a, b stats.VolumeStats) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// isDue is false for a volume that is not mounted, where a driver would measure the node's own disk.
func (m *Manager) isDue(p *publication) bool {
	return p.ready && p.usage.answered == nil && time.Since(p.usage.askedAt) >= m.timing.statsAge
}

// measureAll starts the calls that are due. The caller holds mu.
func (m *Manager) measureAll() {
	for _, v := range m.volumes {
		for p := range v.users {
			if !m.isDue(p) {
				continue
			}
			answered := make(chan struct{})
			p.usage.askedAt, p.usage.answered = time.Now(), answered
			m.background(func() {
				defer close(answered)
				figures, err := m.measure(p)
				if err != nil {
					m.host.Log.Debug("cannot measure a CSI volume", "path", p.path, "error", err)
				}
				m.locked(func() { p.usage.figures, p.usage.answered = figures, nil })
			})
		}
	}
}

func (m *Manager) measure(p *publication) (*stats.FsStats, error) {
	d, err := m.findDriver(p.volume.id.Driver)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(p.wanted, m.timing.call)
	defer cancel()
	select {
	case d.statsCalls <- struct{}{}:
		defer func() { <-d.statsCalls }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	c, err := m.connect(ctx, d.info.Name)
	if err != nil {
		return nil, err
	}
	defer c.close()
	if !c.capabilities.Has(spec.NodeServiceCapability_RPC_GET_VOLUME_STATS) {
		return nil, nil
	}
	answer, err := c.NodeGetVolumeStats(ctx, &spec.NodeGetVolumeStatsRequest{VolumeId: p.volume.id.Handle, VolumePath: p.path})
	if len(answer.GetUsage()) == 0 {
		return nil, clean(err)
	}
	figures := &stats.FsStats{Time: metav1.Now()}
	for _, u := range answer.GetUsage() {
		switch total, used, available := count(u.GetTotal()), count(u.GetUsed()), count(u.GetAvailable()); u.GetUnit() {
		case spec.VolumeUsage_BYTES:
			figures.CapacityBytes, figures.UsedBytes, figures.AvailableBytes = total, used, available
		case spec.VolumeUsage_INODES:
			figures.Inodes, figures.InodesUsed, figures.InodesFree = total, used, available
		}
	}
	return figures, nil
}

// count is nil for a figure that cannot be one.
func count(n int64) *uint64 {
	if n < 0 {
		return nil
	}
	return new(uint64(n))
}

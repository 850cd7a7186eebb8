package plugin

import (
	"context"
	"errors"
	"maps"
	"runtime"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonUnreachable = "PluginUnreachable"
	// firstPingTime keeps a silent plugin from holding up the Node's registration.
	firstPingTime = 5 * time.Second
	maxResources  = 64
)

// backend is what the pings have shown.
type backend struct {
	// dialect does not change once it is settled. unanswered counts the attempts to recognise it.
	dialect    Dialect
	settled    bool
	unanswered int

	pinged bool
	outage *provider.Problem
	// offered is the most of each resource that a ping has given; nil until one has worked.
	offered        v1.ResourceList
	warnedOfTaints bool
	// tookJob is when the plugin last took a job, and zero if another has been sent since.
	tookJob time.Time
}

func (p *plugin) Node(ctx context.Context) (provider.NodeInfo, error) {
	p.mu.Lock()
	pinged := p.pinged
	p.mu.Unlock()
	if !pinged {
		ctx, cancel := context.WithTimeout(ctx, firstPingTime)
		defer cancel()
		p.ping(ctx)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	info := provider.NodeInfo{
		OS: "linux", Architecture: runtime.GOARCH, Unreachable: p.outage,
		System: v1.NodeSystemInfo{OSImage: "vkubelet plugin", ContainerRuntimeVersion: "plugin://1"},
	}
	if p.offered != nil {
		info.Capacity = v1.ResourceList{
			v1.ResourceCPU:              resource.MustParse("1000"),
			v1.ResourceMemory:           resource.MustParse("4Ti"),
			v1.ResourceEphemeralStorage: resource.MustParse("16Ti"),
			v1.ResourcePods:             resource.MustParse("1000"),
		}
		maps.Copy(info.Capacity, p.offered.DeepCopy())
	}
	return info, nil
}

// ping reports whether the plugin is well.
func (p *plugin) ping(ctx context.Context) bool {
	reply, err := p.client.ping(ctx)
	if err == nil {
		err = p.recognise(ctx)
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		p.beginOutage(err)
		return false
	}
	if grew := p.offer(reply); grew || p.outage != nil || !p.pinged {
		p.host.Observer.NodeChanged()
	}
	if p.outage != nil {
		p.host.Log.Info("The plugin is back")
	}
	if p.outage != nil || !p.pinged {
		p.pinged, p.outage = true, nil
		for uid, j := range p.jobs {
			j.failures, j.retryAt = 0, time.Time{}
			p.queue.Add(uid)
		}
	}
	if len(reply.Taints) > 0 && !p.warnedOfTaints {
		p.warnedOfTaints = true
		p.host.Log.Warn("The plugin asks for taints, which a node cannot give itself: add them with `kubectl taint`",
			"count", len(reply.Taints), "first", quote(reply.Taints[0].Key+":"+reply.Taints[0].Effect, false))
	}
	return true
}

func (p *plugin) beginOutage(err error) {
	problem := provider.Problem{Reason: reasonUnreachable, Message: describe(err, false)}
	if p.pinged = true; p.outage != nil {
		// The first cause stands, since a plugin's text may differ each time.
		return
	}
	p.outage = &problem
	p.host.Log.Warn("The plugin is unreachable; pods stay as they are", "err", problem.Message)
	p.host.Observer.NodeChanged()
	for _, j := range p.jobs {
		if j.Stage == unsent && j.source != nil {
			p.obstruct(j, newObstacle(problem.Reason, problem.Message))
		}
	}
}

// offer keeps the highest figures, since the Slurm plugin gives what is free just now.
// A node that shrank with them would count its own pods twice, and fail pods that could queue.
func (b *backend) offer(reply pingReply) (grew bool) {
	if b.offered == nil {
		b.offered, grew = v1.ResourceList{}, true
	}
	take := func(name v1.ResourceName, figure string, whole bool) {
		amount, ok := parseAmount(figure, whole)
		most, known := b.offered[name]
		if ok && (known && amount.Cmp(most) > 0 || !known && len(b.offered) < maxResources) {
			b.offered[name], grew = amount, true
		}
	}
	take(v1.ResourceCPU, reply.Resources.CPU, false)
	take(v1.ResourceMemory, reply.Resources.Memory, false)
	take(v1.ResourcePods, reply.Resources.Pods, true)
	for _, a := range reply.Resources.Accelerators {
		if strings.Contains(a.ResourceType, "/") && len(content.IsLabelKey(a.ResourceType)) == 0 {
			take(v1.ResourceName(a.ResourceType), a.Available, true)
		}
	}
	return grew
}

func parseAmount(figure string, whole bool) (resource.Quantity, bool) {
	// A huge exponent takes minutes to compare.
	if len(figure) > 24 || strings.ContainsAny(figure, "eE") {
		return resource.Quantity{}, false
	}
	amount, err := resource.ParseQuantity(figure)
	_, integral := amount.AsInt64()
	return amount, err == nil && amount.Sign() >= 0 && (integral || !whole)
}

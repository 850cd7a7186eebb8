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
	// firstPingTimeout keeps a silent plugin from holding up the Node's registration.
	firstPingTimeout = 5 * time.Second
	maxResources     = 64
	// maxRecogniseAttempts bounds the wait for a plugin that answers the ping, but hangs up on a route that it lacks.
	maxRecogniseAttempts = 3
)

// backendInfo is what the pings have shown.
type backendInfo struct {
	dialect Dialect
	// dialectFinal says that the dialect was set or recognised, or that the attempts to recognise it are over.
	dialectFinal      bool
	recogniseAttempts int

	pinged bool
	outage *provider.Problem
	// capacity is the most of each resource that a ping has reported. It is nil until one has worked.
	capacity       v1.ResourceList
	warnedOfTaints bool
	// lastCreate is when a /create last succeeded, and zero if another has been sent since.
	lastCreate time.Time
}

func (p *plugin) Node(ctx context.Context) (provider.NodeInfo, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.backend.pinged {
		ctx, cancel := context.WithTimeout(ctx, firstPingTimeout)
		defer cancel()
		p.ping(ctx)
	}

	info := provider.NodeInfo{
		OS: "linux", Architecture: runtime.GOARCH, Unreachable: p.backend.outage,
		System: v1.NodeSystemInfo{OSImage: "vkubelet plugin", ContainerRuntimeVersion: "plugin://1"},
	}
	if p.backend.capacity != nil {
		info.Capacity = v1.ResourceList{
			v1.ResourceCPU:              resource.MustParse("1000"),
			v1.ResourceMemory:           resource.MustParse("4Ti"),
			v1.ResourceEphemeralStorage: resource.MustParse("16Ti"),
			v1.ResourcePods:             resource.MustParse("1000"),
		}
		maps.Copy(info.Capacity, p.backend.capacity.DeepCopy())
	}
	return info, nil
}

// ping reports whether the plugin is healthy.
func (p *plugin) ping(ctx context.Context) bool {
	var reply pingReply
	var err error
	p.unlocked(func() { reply, err = p.client.ping(ctx) })
	if err == nil && !p.backend.dialectFinal {
		err = p.recognise(ctx)
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return false
	}
	if err != nil {
		p.beginOutage(err)
		return false
	}
	if grew := p.backend.raiseCapacity(reply); grew || p.backend.outage != nil || !p.backend.pinged {
		p.host.Observer.NodeChanged()
	}
	if p.backend.outage != nil {
		p.host.Log.Info("the plugin is back")
	}
	if p.backend.outage != nil || !p.backend.pinged {
		p.backend.pinged, p.backend.outage = true, nil
		for uid, j := range p.jobs {
			p.resetBackoff(j)
			p.queue.Add(uid)
		}
	}
	if len(reply.Taints) > 0 && !p.backend.warnedOfTaints {
		p.backend.warnedOfTaints = true
		p.host.Log.Warn("the plugin asks for taints, which a node cannot give itself: add them with `kubectl taint`",
			"count", len(reply.Taints), "first", quote(reply.Taints[0].Key+":"+reply.Taints[0].Effect, fullText))
	}
	return true
}

func (p *plugin) beginOutage(err error) {
	problem := provider.Problem{Reason: reasonUnreachable, Message: describe(err, fullText)}
	p.backend.pinged = true
	if p.backend.outage != nil {
		// The first cause is kept, since a plugin's text may differ each time.
		return
	}
	p.backend.outage = &problem
	p.host.Log.Warn("the plugin is unreachable; pods stay as they are", "error", problem.Message)
	p.host.Observer.NodeChanged()
	for _, j := range p.jobs {
		if j.state.unsent() && j.pod != nil {
			p.setWaitingReason(j, problem.Reason, problem.Message)
		}
	}
}

// recognise finds out the dialect. Until this succeeds, the plugin counts as unreachable.
func (p *plugin) recognise(ctx context.Context) (err error) {
	var dialect Dialect
	p.unlocked(func() { dialect, err = p.client.dialect(ctx) })
	if p.backend.dialectFinal {
		return nil
	}
	p.backend.recogniseAttempts++
	if err != nil && p.backend.recogniseAttempts < maxRecogniseAttempts {
		return err
	}
	p.backend.dialect, p.backend.dialectFinal = dialect, true
	if dialect == Portable {
		p.host.Log.Info("the plugin is not recognised, so pods are sent in a cautious form", "hint", setDialect)
	} else {
		p.host.Log.Info("recognised the plugin", "dialect", dialect)
	}
	return nil
}

// raiseCapacity keeps the highest figures, since the Slurm plugin reports what is free at the moment.
// A node that shrank with them would count its own pods twice, and fail pods that could queue.
func (b *backendInfo) raiseCapacity(reply pingReply) (grew bool) {
	if b.capacity == nil {
		b.capacity, grew = v1.ResourceList{}, true
	}
	take := func(name v1.ResourceName, figure string, whole bool) {
		amount, ok := parseAmount(figure, whole)
		most, known := b.capacity[name]
		if ok && (known && amount.Cmp(most) > 0 || !known && len(b.capacity) < maxResources) {
			b.capacity[name], grew = amount, true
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

package services

import (
	"fmt"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// reason is an event's.
type reason string

const (
	reasonIsolated        reason = "IsolatedByNetworkPolicy"
	reasonNotAdmitted     reason = "GatewayNotAdmitted"
	reasonCannotDial      reason = "NodeCannotDialPods"
	reasonProtocol        reason = "UnsupportedProtocol"
	reasonNoClusterIP     reason = "NoClusterIP"
	reasonIPFamily        reason = "UnsupportedIPFamily"
	reasonTrafficPolicy   reason = "LocalTrafficPolicy"
	reasonTopology        reason = "TopologyIgnored"
	reasonSessionAffinity reason = "SharedSessionAffinity"
	reasonExportLabel     reason = "InvalidExportLabel"
	reasonNoPort          reason = "NoGatewayPort"
	reasonWriteFailed     reason = "FailedToUpdateEndpointSlices"
)

// warning is about a Service, or about one of its pods.
type warning struct {
	object  identity
	onPod   bool
	reason  reason
	message string
	// cause ends the message. Its text may vary while the problem stays the same.
	cause error
}

func warnService(s *service, r reason, format string, args ...any) warning {
	return warning{object: s.identity, reason: r, message: fmt.Sprintf(format, args...)}
}

func warnPod(p *pod, r reason, format string, args ...any) warning {
	return warning{object: p.identity, onPod: true, reason: r, message: fmt.Sprintf(format, args...)}
}

func (w warning) because(cause error) warning {
	w.cause = cause
	return w
}

// uncarried tells what the gateway carries in neither direction. Each message starts with the consequence.
func uncarried(s *service, consequence string) []warning {
	switch {
	case s.externalName:
		return []warning{warnService(s, reasonNoClusterIP, "%s: it is of type ExternalName, and the gateway needs a cluster IP.", consequence)}
	case len(s.clusterIPs) == 0:
		return []warning{warnService(s, reasonNoClusterIP, "%s: it is headless, and the gateway needs a cluster IP.", consequence)}
	case len(s.otherPorts) == 0:
		return nil
	}
	var ports []string
	for _, port := range s.otherPorts {
		ports = append(ports, fmt.Sprintf("%d/%s", port.Port, port.Protocol))
	}
	return []warning{warnService(s, reasonProtocol, "%s on %s: the gateway carries TCP only.", consequence, strings.Join(ports, ", "))}
}

type warningID struct {
	object  types.UID
	message string
}

// warner records an event when a problem begins, and no more while it lasts.
type warner struct {
	events *kube.Recorder

	mu       sync.Mutex
	standing map[cache.ObjectName]sets.Set[warningID]
}

func newWarner(events *kube.Recorder) *warner {
	return &warner{events: events, standing: map[cache.ObjectName]sets.Set[warningID]{}}
}

// set takes all of a Service's problems.
func (w *warner) set(service cache.ObjectName, warnings []warning) {
	w.mu.Lock()
	defer w.mu.Unlock()
	before, now := w.standing[service], sets.New[warningID]()
	for _, one := range warnings {
		id := warningID{one.object.uid, one.message}
		if !before.Has(id) && !now.Has(id) {
			w.record(one)
		}
		now.Insert(id)
	}
	if len(now) == 0 {
		delete(w.standing, service)
	} else {
		w.standing[service] = now
	}
}

func (w *warner) record(one warning) {
	message := one.message
	if one.cause != nil {
		message += ": " + one.cause.Error()
	}
	if one.onPod {
		w.events.Pod(provider.Event{Pod: &v1.Pod{ObjectMeta: one.object.meta()}, Warning: true, Reason: string(one.reason), Message: message})
	} else {
		w.events.Service(&v1.Service{ObjectMeta: one.object.meta()}, v1.EventTypeWarning, string(one.reason), message)
	}
}

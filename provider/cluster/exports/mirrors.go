package exports

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const (
	// sharedKey marks a mirror that pods of other namespaces than its Service's have been offered.
	sharedKey = remoteapi.KeyPrefix + "shared"
	// holdersKey marks a retired mirror, which leads nowhere. It lists the pods that may still have
	// its address. Until they have ended, the remote cluster must not give that to a stranger.
	holdersKey = remoteapi.KeyPrefix + "held-by"
	// nextPortKey, on the name server's Service, is where the search for a free relay port goes on.
	nextPortKey = remoteapi.KeyPrefix + "next-port"
	// maxPorts leaves most of the range free, so that a port rests long before it is used again.
	maxPorts = 4096
)

func nameOf(service *v1.Service) types.NamespacedName {
	return types.NamespacedName{Namespace: service.Namespace, Name: service.Name}
}

// mirrorName leaves out the UID, so that a Service which is made anew keeps its address.
func mirrorName(home types.NamespacedName) string {
	return remoteapi.HashedName("to-"+home.Name+"-"+home.Namespace, "export", home.Namespace, home.Name)
}

// homeOf returns the Service that a remote one mirrors. A copy has the labels and annotations too, but not the name.
func homeOf(owner remoteapi.Owner, remote *v1.Service) (home types.NamespacedName, isMirror bool) {
	home = types.NamespacedName{Namespace: remote.Annotations[remoteapi.NamespaceKey], Name: remote.Annotations[remoteapi.NameKey]}
	return home, owner.Owns(remote) && remote.Name == mirrorName(home)
}

// demand is what the pods that use the relay need of it.
type demand struct {
	// pods has the home namespace of each.
	pods map[types.UID]string
	// exports has the Services that each of those namespaces may reach.
	exports map[string][]*v1.Service
	// tolerations are those of the pods that are yet to be made.
	tolerations []v1.Toleration
}

// wish is a Service that some pod may reach.
type wish struct {
	service *v1.Service
	shared  bool
}

func (d demand) wishes() map[types.NamespacedName]wish {
	wishes := map[types.NamespacedName]wish{}
	for namespace, services := range d.exports {
		for _, service := range services {
			name := nameOf(service)
			wishes[name] = wish{service, wishes[name].shared || namespace != service.Namespace}
		}
	}
	return wishes
}

// relayService returns a copy of current, or else a new Service, that leads to the relay.
func relayService(owner remoteapi.Owner, name string, current *v1.Service, ports []v1.ServicePort) *v1.Service {
	service := current.DeepCopy()
	if service == nil {
		service = &v1.Service{ObjectMeta: relayMeta(owner, name)}
	} else if service.Annotations == nil {
		service.Annotations = map[string]string{}
	}
	service.Spec.Type, service.Spec.Selector, service.Spec.Ports = v1.ServiceTypeClusterIP, relayLabels(), ports
	return service
}

func dnsService(owner remoteapi.Owner, current *v1.Service, nextPort int32) *v1.Service {
	service := relayService(owner, relayName, current, []v1.ServicePort{
		{Name: "dns", Protocol: v1.ProtocolUDP, Port: 53, TargetPort: intstr.FromInt32(relay.DNSPort)},
		{Name: "dns-tcp", Protocol: v1.ProtocolTCP, Port: 53, TargetPort: intstr.FromInt32(relay.DNSPort)},
	})
	service.Annotations[nextPortKey] = strconv.Itoa(int(nextPort))
	return service
}

// activeMirror returns the mirror as it should be. It keeps the relay ports of the current one, which may be nil.
func activeMirror(owner remoteapi.Owner, wanted wish, current *v1.Service, free *portPool) (*v1.Service, error) {
	var ports []v1.ServicePort
	for _, port := range wanted.service.Spec.Ports {
		target, err := free.portFor(current, port.Port)
		if err != nil {
			return nil, err
		}
		ports = append(ports, v1.ServicePort{Name: port.Name, Protocol: v1.ProtocolTCP, Port: port.Port, TargetPort: intstr.FromInt32(target)})
	}
	home := nameOf(wanted.service)
	mirror := relayService(owner, mirrorName(home), current, ports)
	mirror.Annotations[remoteapi.NamespaceKey], mirror.Annotations[remoteapi.NameKey] = home.Namespace, home.Name
	delete(mirror.Annotations, holdersKey)
	if wanted.shared {
		mirror.Annotations[sharedKey] = "true"
	}
	return mirror, nil
}

// retiredMirror returns a mirror that no pod may use any more as it should be, or nil if it can go.
func retiredMirror(current *v1.Service, pods map[types.UID]string) *v1.Service {
	recorded, retired := current.Annotations[holdersKey]
	before := sets.New(strings.Fields(recorded)...)
	holders := sets.New[string]()
	for uid, namespace := range pods {
		// A short digest keeps thousands of pods within an annotation. A collision only keeps the mirror longer.
		holder := remoteapi.Hash(string(uid))[:8]
		offered := current.Annotations[sharedKey] != "" || namespace == current.Annotations[remoteapi.NamespaceKey]
		switch {
		case before.Has(holder):
			return current
		case !retired && offered:
			holders.Insert(holder)
		}
	}
	if len(holders) == 0 {
		return nil
	}
	mirror := current.DeepCopy()
	mirror.Annotations[holdersKey] = strings.Join(sets.List(holders), " ")
	return mirror
}

// portPool hands out the relay's ports in turn. A freed one thus comes again only after thousands
// of others, when no proxy of the remote cluster still has a rule that leads to it.
type portPool struct {
	next int32
	// users counts the mirrors' ports that lead to each relay port.
	users map[int32]int
}

// recoverPorts reads the assignment from the relay's Services, which are keyed by name.
func recoverPorts(services map[string]*v1.Service) *portPool {
	pool := &portPool{next: relay.FirstPort, users: map[int32]int{}}
	for _, service := range services {
		for _, port := range service.Spec.Ports {
			if inRange(port.TargetPort.IntVal) {
				pool.users[port.TargetPort.IntVal]++
			}
		}
	}
	if len(pool.users) > 0 {
		pool.next = after(slices.Max(slices.Collect(maps.Keys(pool.users))))
	}
	if dns := services[relayName]; dns != nil {
		if next, err := strconv.ParseInt(dns.Annotations[nextPortKey], 10, 32); err == nil && inRange(int32(next)) {
			pool.next = int32(next)
		}
	}
	return pool
}

func inRange(port int32) bool { return relay.FirstPort <= port && port <= relay.LastPort }

func after(port int32) int32 {
	if port == relay.LastPort {
		return relay.FirstPort
	}
	return port + 1
}

// portFor returns the relay port that the mirror, which may be nil, has to itself for a port, or else a new one.
func (p *portPool) portFor(mirror *v1.Service, port int32) (int32, error) {
	if mirror != nil {
		for _, had := range mirror.Spec.Ports {
			if had.Port == port && p.users[had.TargetPort.IntVal] == 1 {
				return had.TargetPort.IntVal, nil
			}
		}
	}
	if len(p.users) >= maxPorts {
		return 0, fmt.Errorf("the relay has %d ports of Services already, which is its limit", maxPorts)
	}
	for p.users[p.next] > 0 {
		p.next = after(p.next)
	}
	taken := p.next
	p.users[taken], p.next = 1, after(taken)
	return taken, nil
}

// exportOf returns the ports of the home Service that its mirror has. A relay port that two
// Services lead to, as after someone's edit, is left out.
func exportOf(home, mirror *v1.Service, assigned *portPool) relay.Export {
	export := relay.Export{Service: nameOf(home), Address: mirror.Spec.ClusterIP}
	for _, port := range home.Spec.Ports {
		for _, mirrored := range mirror.Spec.Ports {
			if target := mirrored.TargetPort.IntVal; mirrored.Port == port.Port && assigned.users[target] == 1 {
				export.Ports = append(export.Ports, relay.Port{Name: port.Name, Port: port.Port, RelayPort: target})
			}
		}
	}
	return export
}

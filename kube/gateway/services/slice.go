package services

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
)

// targetPortsAnnotation on a slice says where its ports lead, as in {"20000":8080}.
// The Service cannot tell the next gateway that, since it may change in between.
const targetPortsAnnotation = "virtual-kubelet.io/target-ports"

// sliceName starts with the Service's name, by which ingress-nginx finds slices.
func sliceName(s *service, e endpoint) string {
	sum := sha256.Sum256(fmt.Append(nil, s.uid, "/", e.pod.uid, "/", kube.FamilyOf(e.address)))
	return fmt.Sprintf("%s-gateway-%x", s.name, sum[:8])
}

// buildSlice takes the gateway's port for each target port. It returns nil if it has none
// of them, because a slice with no ports stands for all.
//
// The owner is the gateway's namespace, so that no slice outlasts the manifest and leads to whichever pod
// gets the gateway's address. The Service cannot be a second owner: the garbage collector waits for all to go.
func buildSlice(s *service, e endpoint, gatewayPorts map[int32]int32, owner *namespace) *discoveryv1.EndpointSlice {
	var ports []discoveryv1.EndpointPort
	targets := map[int32]int32{}
	for _, port := range s.tcpPorts {
		target := e.pod.targetPort(port)
		if number, found := gatewayPorts[target]; found {
			targets[number] = target
			ports = append(ports, discoveryv1.EndpointPort{Name: new(port.Name), Protocol: new(v1.ProtocolTCP), Port: &number, AppProtocol: port.AppProtocol})
		}
	}
	if len(ports) == 0 {
		return nil
	}
	annotation, _ := json.Marshal(targets) // numbers always encode
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: s.namespace, Name: sliceName(s, e),
			// Proxies choose slices by the labels of their Services, such as service-proxy-name.
			Labels:          labels.Merge(s.labels, labels.Set{discoveryv1.LabelServiceName: s.name, discoveryv1.LabelManagedBy: ManagedBy}),
			Annotations:     map[string]string{targetPortsAnnotation: string(annotation)},
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Namespace", Name: owner.name, UID: owner.uid}},
		},
		AddressType: discoveryv1.AddressType(kube.FamilyOf(e.address)),
		Ports:       ports,
		Endpoints: []discoveryv1.Endpoint{{
			Addresses:  []string{e.address.String()},
			Conditions: discoveryv1.EndpointConditions{Ready: &e.ready, Serving: &e.serving, Terminating: new(e.pod.terminating)},
			TargetRef:  &v1.ObjectReference{Kind: "Pod", Namespace: e.pod.namespace, Name: e.pod.name, UID: e.pod.uid},
		}},
	}
	delete(slice.Labels, v1.IsHeadlessService)
	if e.node != "" {
		slice.Endpoints[0].NodeName = &e.node
	}
	return slice
}

// digest stands for all that the gateway writes in a slice. The zero value stands for no slice.
type digest [sha256.Size]byte

func digestOf(slice *discoveryv1.EndpointSlice) digest {
	if slice == nil {
		return digest{}
	}
	ours := *slice
	ours.ObjectMeta = metav1.ObjectMeta{
		Labels: slice.Labels, OwnerReferences: slice.OwnerReferences,
		Annotations: map[string]string{targetPortsAnnotation: slice.Annotations[targetPortsAnnotation]},
	}
	data, _ := ours.Marshal() // it cannot fail, and it sorts maps
	return sha256.Sum256(data)
}

// target is where one of the gateway's ports leads.
type target struct {
	pod  types.UID
	port int32
}

type endpointSlice struct {
	identity
	service cache.ObjectName
	digest  digest
	ports   []slicePort
}

// slicePort is one that a slice names. Its target is as the slice claims it, and may be incomplete.
type slicePort struct {
	number int32
	target target
}

func trimSlice(whole *discoveryv1.EndpointSlice) *endpointSlice {
	s := &endpointSlice{
		identity: identityOf(whole), digest: digestOf(whole),
		service: cache.NewObjectName(whole.Namespace, whole.Labels[discoveryv1.LabelServiceName]),
	}
	var pod types.UID
	if len(whole.Endpoints) == 1 && whole.Endpoints[0].TargetRef != nil {
		pod = whole.Endpoints[0].TargetRef.UID
	}
	var targets map[int32]int32
	_ = json.Unmarshal([]byte(whole.Annotations[targetPortsAnnotation]), &targets) // a port with no target leads nowhere
	for _, port := range whole.Ports {
		if port.Port != nil {
			s.ports = append(s.ports, slicePort{*port.Port, target{pod, targets[*port.Port]}})
		}
	}
	return s
}

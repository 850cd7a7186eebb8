package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
)

const (
	// ownersAnnotation is on each slice of kubelet ports, and holds their owners as JSON.
	ownersAnnotation = "virtual-kubelet.io/gateway-nodes"
	linkPortName     = "link"
	// portsPerSlice is the API's limit.
	portsPerSlice = 100
)

func kubeletPortName(port int32) string { return fmt.Sprint("kubelet-", port) }

// newSlice returns an empty slice of the gateway's Service. It has no owner, so that its records outlast the Service.
func newSlice(suffix string, family netip.Addr) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Name:   gateway.Name + "-" + suffix,
			Labels: map[string]string{discoveryv1.LabelServiceName: gateway.Name, discoveryv1.LabelManagedBy: services.ManagedBy},
		},
		AddressType: discoveryv1.AddressTypeIPv6,
	}
	if family.Is4() {
		slice.AddressType = discoveryv1.AddressTypeIPv4
	}
	return slice
}

func isOwnSlice(slice *discoveryv1.EndpointSlice) bool {
	return slice.Labels[discoveryv1.LabelServiceName] == gateway.Name && slice.Labels[discoveryv1.LabelManagedBy] == services.ManagedBy
}

// wantedSlices has, for each of the pod's IPs, a slice for the link and one for each
// hundred of kubelet ports. So a port never moves from one slice to another.
func wantedSlices(settings Settings, all owners, ready bool) (wanted []*discoveryv1.EndpointSlice) {
	hundreds := map[int32]owners{}
	for port, node := range all {
		first := port - port%portsPerSlice
		if hundreds[first] == nil {
			hundreds[first] = owners{}
		}
		hundreds[first][port] = node
	}
	pod := settings.Pod
	for _, ip := range pod.IPs {
		add := func(suffix string) *discoveryv1.EndpointSlice {
			slice := newSlice(suffix, ip)
			slice.Name += "-" + strings.ToLower(string(slice.AddressType))
			slice.Endpoints = []discoveryv1.Endpoint{{
				Addresses:  []string{ip.String()},
				Conditions: discoveryv1.EndpointConditions{Ready: &ready},
				TargetRef:  &v1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name},
			}}
			if pod.Node != "" {
				slice.Endpoints[0].NodeName = &pod.Node
			}
			wanted = append(wanted, slice)
			return slice
		}
		add(linkPortName).Ports = []discoveryv1.EndpointPort{endpointPort(linkPortName, settings.LinkPort)}
		for first, some := range hundreds {
			slice := add(kubeletPortName(first))
			text, _ := json.Marshal(some) // such a map always encodes
			slice.Annotations = map[string]string{ownersAnnotation: string(text)}
			for _, port := range slices.Sorted(maps.Keys(some)) {
				slice.Ports = append(slice.Ports, endpointPort(kubeletPortName(port), port))
			}
		}
	}
	return wanted
}

func endpointPort(name string, port int32) discoveryv1.EndpointPort {
	return discoveryv1.EndpointPort{Name: &name, Port: &port, Protocol: new(v1.ProtocolTCP)}
}

// recordedOwners reads what wantedSlices wrote. With an error, it still returns all that is legible.
func recordedOwners(published []discoveryv1.EndpointSlice) (all owners, err error) {
	all = owners{}
	for _, slice := range published {
		if text, found := slice.Annotations[ownersAnnotation]; found && isOwnSlice(&slice) {
			if damage := json.Unmarshal([]byte(text), &all); damage != nil {
				err = errors.Join(err, fmt.Errorf("the EndpointSlice %s: %w", slice.Name, damage))
			}
		}
	}
	return all, err
}

func sliceNamed(all []discoveryv1.EndpointSlice, name string) *discoveryv1.EndpointSlice {
	if i := slices.IndexFunc(all, func(slice discoveryv1.EndpointSlice) bool { return slice.Name == name }); i >= 0 {
		return &all[i]
	}
	return nil
}

// writeSlice makes the current slice, which may be nil, as wanted. It keeps the labels and annotations of others.
func writeSlice(ctx context.Context, client discoveryclient.EndpointSliceInterface, current, wanted *discoveryv1.EndpointSlice) error {
	if current == nil {
		_, err := client.Create(ctx, wanted, metav1.CreateOptions{})
		return err
	}
	next := current.DeepCopy()
	next.Endpoints, next.Ports = wanted.Endpoints, wanted.Ports
	for key, value := range wanted.Labels {
		metav1.SetMetaDataLabel(&next.ObjectMeta, key, value)
	}
	for key, value := range wanted.Annotations {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, key, value)
	}
	if equality.Semantic.DeepEqual(current, next) {
		return nil
	}
	_, err := client.Update(ctx, next, metav1.UpdateOptions{})
	return err
}

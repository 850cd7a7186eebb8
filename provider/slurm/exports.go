package slurm

import (
	"context"
	"errors"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const exportDialTimeout = 30 * time.Second

// exportsFor is what the Manifests of a namespace's pods say of Services.
func exportsFor(source provider.Exports, namespace string) *spool.Exports {
	if source == nil {
		return nil
	}
	exports := &spool.Exports{}
	for _, service := range source.For(namespace) {
		exported := spool.Service{Namespace: service.Namespace, Name: service.Name, ClusterIPs: service.Spec.ClusterIPs}
		for _, port := range service.Spec.Ports {
			exported.Ports = append(exported.Ports, spool.ServicePort{Name: port.Name, Port: port.Port})
		}
		exports.Services = append(exports.Services, exported)
	}
	return exports
}

func (l linkedJobs) DialExport(ctx context.Context, uid types.UID, service types.NamespacedName, port int32) (io.ReadWriteCloser, error) {
	if l.p.host.Exports == nil {
		return nil, errors.New("the node no longer lets its pods reach Services")
	}
	ctx, cancel := context.WithTimeout(ctx, exportDialTimeout)
	defer cancel()
	return l.p.host.Exports.Dial(ctx, uid, service, port)
}

package storage

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
)

// driverCache watches the cluster's CSIDrivers, from the first call of informer on.
type driverCache struct {
	informer func() *kube.Informer[storagev1.CSIDriver]
	stop     context.CancelFunc
	// failure is the watch's last error.
	failure atomic.Pointer[error]
}

func newDriverCache(client Client) *driverCache {
	ctx, stop := context.WithCancel(context.Background())
	d := &driverCache{stop: stop}
	d.informer = sync.OnceValue(func() *kube.Informer[storagev1.CSIDriver] {
		source := kube.ListWatch(client, client.StorageV1().CSIDrivers(), "")
		informer := kube.NewInformer(source, &storagev1.CSIDriver{}, trimDriver, func(_, _ *storagev1.CSIDriver) {})
		// The error goes to the pods that wait, and not to the log at each try. This fails only once it has started.
		_ = informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) { d.failure.Store(&err) })
		go informer.RunWithContext(ctx)
		return informer
	})
	return d
}

func trimDriver(driver *storagev1.CSIDriver) *storagev1.CSIDriver {
	return &storagev1.CSIDriver{ObjectMeta: *kube.Identity(driver), Spec: driver.Spec}
}

// Driver implements provider.Storage.
func (c *Controller) Driver(ctx context.Context, name string) (*storagev1.CSIDriver, error) {
	informer := c.drivers.informer()
	if !informer.HasSynced() {
		ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
		defer cancel()
		select {
		case <-informer.HasSyncedChecker().Done():
		case <-ctx.Done():
			reason := context.Cause(ctx)
			if failure := c.drivers.failure.Load(); failure != nil {
				reason = *failure
			}
			return nil, fmt.Errorf("the API server has not listed its CSIDrivers: %w", reason)
		}
	}
	driver, _ := informer.Get("", name)
	return driver, nil
}

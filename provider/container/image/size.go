//go:build linux

package image

import (
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/api/resource"
)

// entryCost is what a file or folder counts beside its content, so that empty ones are not free.
const entryCost = 4 << 10

var errTooLarge = errors.New("the most that VKUBELET_IMAGE_MAX_SIZE allows")

func tooLarge(how string, limit int64) error {
	return fmt.Errorf("the image is larger than %s %s, %w", resource.NewQuantity(limit, resource.BinarySI), how, errTooLarge)
}

// checkPulledSize goes by the manifest, which no blob may outgrow.
func checkPulledSize(blobs []blob, limit int64) error {
	left := limit
	for _, b := range blobs {
		if b.Size > left {
			return tooLarge("to download", limit)
		}
		left -= max(b.Size, 0)
	}
	return nil
}

// allowance counts what an image unpacks to. Its layers share it.
type allowance struct {
	limit int64

	mu    sync.Mutex
	spent int64
}

func (a *allowance) spend(bytes int64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if bytes > a.limit-a.spent {
		return tooLarge("unpacked", a.limit)
	}
	a.spent += bytes
	return nil
}

// Write spends the length of p.
func (a *allowance) Write(p []byte) (int, error) {
	if err := a.spend(int64(len(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}

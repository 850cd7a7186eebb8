package registry

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/moby/go-archive/compression"
	"k8s.io/apimachinery/pkg/api/resource"
)

// ReadLayer hands a blob's archive to use as it arrives. It succeeds only if both of its digests are right.
func ReadLayer(ctx context.Context, from Source, b Blob, maxSize int64, use func(archive io.Reader) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := from.Open(ctx, b.Descriptor)
	if err != nil {
		return err
	}
	plain, err := compression.DecompressStream(body)
	if err != nil {
		return err
	}
	defer func() {
		cancel() // a decompressor that reads ahead may be waiting for the network
		plain.Close()
	}()

	sum := sha256.New()
	// Padding between entries takes no disk, but it too must not decompress without end.
	archive := io.TeeReader(contextReader{ctx, plain}, io.MultiWriter(sum, &SizeBudget{Limit: maxSize}))
	if err := use(archive); err != nil {
		return err
	}
	// The digests cover what follows the last entry too, and the blob's is checked at its end.
	for _, rest := range []io.Reader{archive, body} {
		if _, err := io.Copy(io.Discard, rest); err != nil {
			return err
		}
	}
	if got := hex.EncodeToString(sum.Sum(nil)); got != b.DiffID {
		return fmt.Errorf("its content has the diff ID sha256:%s, but the image says sha256:%s", got, b.DiffID)
	}
	return nil
}

// contextReader ends with its context, even while a few buffered bytes inflate into many.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

// EntryCost is what a file or folder counts beside its content, so that empty ones are not free.
const EntryCost = 4 << 10

// ErrTooLarge ends the error of an image that passes Options.MaxSize.
var ErrTooLarge = errors.New("the most that VKUBELET_IMAGE_MAX_SIZE allows")

// TooLarge wraps ErrTooLarge. how says which size is meant, such as "unpacked".
func TooLarge(how string, limit int64) error {
	return fmt.Errorf("the image is larger than %s %s, %w", resource.NewQuantity(limit, resource.BinarySI), how, ErrTooLarge)
}

// CheckBlobSizes goes by the manifest, which no blob may outgrow.
func CheckBlobSizes(blobs []Blob, limit int64, how string) error {
	left := limit
	for _, b := range blobs {
		if b.Size > left {
			return TooLarge(how, limit)
		}
		left -= max(b.Size, 0)
	}
	return nil
}

// SizeBudget counts what an image unpacks to. Its layers share it.
type SizeBudget struct {
	Limit int64

	mu    sync.Mutex
	spent int64
}

// Spend fails, and counts nothing, if the bytes would pass the limit.
func (a *SizeBudget) Spend(bytes int64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if bytes > a.Limit-a.spent {
		return TooLarge("unpacked", a.Limit)
	}
	a.spent += bytes
	return nil
}

// Write spends the length of p.
func (a *SizeBudget) Write(p []byte) (int, error) {
	if err := a.Spend(int64(len(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}

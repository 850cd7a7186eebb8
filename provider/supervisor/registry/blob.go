package registry

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"time"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"k8s.io/apimachinery/pkg/util/wait"
)

// MaxEmptyTries is how many requests in a row may bring no new byte before a download fails.
const MaxEmptyTries = 6

// blobReader downloads a blob, and resumes where a connection was cut. Its last
// read fails unless the digest is right. Cancelling its context closes it.
type blobReader struct {
	ctx  context.Context
	from *repository
	want ggcrv1.Descriptor

	body   io.ReadCloser
	sum    hash.Hash
	offset int64
	err    error
	// emptyTries counts the requests since the last new byte.
	emptyTries   int
	backoff      wait.Backoff
	refusesRange bool
}

func (r *repository) Open(ctx context.Context, d ggcrv1.Descriptor) (io.Reader, error) {
	sum, err := ggcrv1.Hasher(d.Digest.Algorithm)
	if err != nil {
		return nil, err
	}
	b := &blobReader{ctx: ctx, from: r, want: d, sum: sum, backoff: r.resumeBackoff}
	return b, b.request()
}

func (b *blobReader) Read(p []byte) (n int, err error) {
	for n == 0 && len(p) > 0 && b.err == nil {
		n, err = b.body.Read(p)
		b.sum.Write(p[:n])
		b.offset += int64(n)
		if n > 0 {
			b.emptyTries = 0
		}
		if b.offset > b.want.Size {
			n, b.err = 0, errors.New("the blob is larger than the manifest says")
		} else if err != nil {
			b.body.Close()
			b.err = b.finishOrResume(err)
		}
	}
	return n, b.err
}

// finishOrResume returns nil if there is a new body to read, and io.EOF if the blob is whole.
func (b *blobReader) finishOrResume(cut error) error {
	got := hex.EncodeToString(b.sum.Sum(nil))
	switch {
	case got == b.want.Digest.Hex:
		return io.EOF
	case b.offset == b.want.Size:
		return fmt.Errorf("its checksum is %s:%s", b.want.Digest.Algorithm, got)
	}
	for {
		// A stalled registry gets only one more try, since each takes the whole timeout.
		if b.emptyTries == MaxEmptyTries || b.emptyTries > 0 && errors.Is(cut, errStalled) {
			// The cause is not wrapped, since readers take an io.EOF in it for a proper end.
			return fmt.Errorf("the download ended after reading %d bytes of %d: %s", b.offset, b.want.Size, cut.Error())
		}
		// The first try after a new byte needs no pause, and starts the back-off afresh.
		var pause time.Duration
		if b.emptyTries == 0 {
			b.backoff = b.from.resumeBackoff
		} else {
			pause = b.backoff.Step()
		}
		select {
		case <-b.ctx.Done():
			return b.ctx.Err()
		case <-time.After(pause):
		}
		if cut = b.request(); cut == nil {
			return nil
		}
	}
}

// request opens a body that starts at the offset.
func (b *blobReader) request() error {
	b.emptyTries++
	name := b.from.name
	url := fmt.Sprintf("%s://%s/v2/%s/blobs/%s", name.Scheme(), name.RegistryStr(), name.RepositoryStr(), b.want.Digest)
	request, err := http.NewRequestWithContext(b.ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	if b.offset > 0 && !b.refusesRange {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", b.offset))
	}
	response, err := b.from.client.Do(request)
	if err != nil {
		return err
	}
	if err := b.seek(response); err != nil {
		response.Body.Close()
		return err
	}
	b.body = response.Body
	return nil
}

// seek skips what was read before, which a server that ignores Range sends again.
func (b *blobReader) seek(response *http.Response) error {
	var start int64
	switch response.StatusCode {
	case http.StatusPartialContent:
		if _, err := fmt.Sscanf(response.Header.Get("Content-Range"), "bytes %d-", &start); err != nil || start < 0 || start > b.offset {
			b.refusesRange = true
			return errors.New("the registry sent another range than was asked for")
		}
	case http.StatusBadRequest, http.StatusRequestedRangeNotSatisfiable, http.StatusNotImplemented:
		b.refusesRange = true
	}
	if err := transport.CheckError(response, http.StatusOK, http.StatusPartialContent); err != nil {
		return err
	}
	_, err := io.CopyN(io.Discard, response.Body, b.offset-start)
	return err
}

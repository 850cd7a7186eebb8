package crilog

import (
	"errors"
	"io"
	"math"

	"github.com/vkubelet/vkubelet/provider"
)

var errLimitReached = errors.New("the byte limit is reached")

// printer turns records back into a container's output.
type printer struct {
	w       io.Writer
	opts    provider.LogOptions
	room    int64
	pending []byte
	// midLine and tooOld describe each stream's current line.
	midLine, tooOld [2]bool
}

func newPrinter(w io.Writer, opts provider.LogOptions) *printer {
	p := &printer{w: w, opts: opts, room: opts.LimitBytes}
	if p.room <= 0 {
		p.room = math.MaxInt64
	}
	return p
}

func (p *printer) add(r record) {
	if p.opts.Stream != "" && p.opts.Stream != streams()[r.stream] {
		return
	}
	startsLine := !p.midLine[r.stream]
	p.midLine[r.stream] = r.partial
	if startsLine {
		p.tooOld[r.stream] = r.time.Before(p.opts.Since)
	}
	if p.tooOld[r.stream] {
		return
	}
	if startsLine && p.opts.Timestamps {
		p.pending = append(r.time.AppendFormat(p.pending, timeLayout), ' ')
	}
	p.pending = append(p.pending, r.text...)
	if !r.partial {
		p.pending = append(p.pending, '\n')
	}
}

func (p *printer) flush() error {
	if len(p.pending) == 0 {
		return nil
	}
	n, err := p.w.Write(p.pending[:min(int64(len(p.pending)), p.room)])
	p.pending = p.pending[:0]
	p.room -= int64(n)
	if err == nil && p.room == 0 {
		return errLimitReached
	}
	return err
}

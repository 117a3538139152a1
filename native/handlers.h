// The custom calls' bodies: from XLA's operands and attributes to the runtime. A device adds only
// its `Memory`. `HANDLERS` in mpiad/abi.py names those that are custom calls.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include "frame.h"
#include "runtime.h"

namespace mpiad {

// The length of a message, in elements of the call's dtype.
inline std::int32_t Elements(const Frame& f, Envelope envelope) {
  return Count(envelope.bytes, {0, Size(f.fields.itemsize)});
}

// `lent` is memory that stays as it is until the request has been waited for, or is empty.
inline RequestId PostSend(const Frame& f, Span lent) {
  const auto mode = static_cast<SendMode>(f.fields.mode);
  const RequestId id = Runtime::Get().Isend(f.memory, f.GetCall(), f.Operand(1), f.Integer(2),
                                            f.Integer(3), mode, f.Integer(4), lent);
  f.SetInteger(0, id);
  return id;
}

inline RequestId PostReceive(const Frame& f, Span lent) {
  const auto bytes = Size(f.fields.bytes);
  const RequestId id =
      Runtime::Get().Irecv(f.GetCall(), bytes, f.Integer(1), f.Integer(2), f.Integer(3), lent);
  f.SetInteger(0, id);
  return id;
}

inline void FinishSend(const Frame& f, RequestId id) {
  const Envelope sent = Runtime::Get().WaitSend(f.GetCall(), id);
  f.SetInteger(0, sent.peer);
  f.SetInteger(1, sent.tag);
}

inline void FinishReceive(const Frame& f, RequestId id) {
  const Envelope got =
      Runtime::Get().WaitRecv(f.memory, f.GetCall(), id, f.Operand(2), f.Result(0));
  f.SetInteger(1, got.peer);
  f.SetInteger(2, got.tag);
  f.SetInteger(3, Elements(f, got));
}

inline void Isend(const Frame& f) { PostSend(f, {}); }
inline void Irecv(const Frame& f) { PostReceive(f, {}); }
inline void WaitSend(const Frame& f) { FinishSend(f, f.Integer(1)); }
inline void WaitRecv(const Frame& f) { FinishReceive(f, f.Integer(1)); }

// A request that is both posted and waited for in here can use XLA's own buffer.
inline void Fused(const Frame& whole) {
  std::vector<RequestId> ids(whole.Steps());
  const bool can_lend = whole.memory.CanLend();
  try {
    for (std::size_t number = 0; number < ids.size(); ++number) {
      const Frame f = whole.Step(number);
      const std::int64_t kind = f.fields.kind, post = f.fields.post;
      const bool lends = can_lend && f.fields.wait >= 0;
      if (kind == kIsend) {
        ids[number] = PostSend(f, lends ? f.Operand(1) : Span{});
      } else if (kind == kIrecv) {
        ids[number] = PostReceive(f, lends ? whole.Step(Size(f.fields.wait)).Result(0) : Span{});
      } else {
        (kind == kWaitSend ? FinishSend : FinishReceive)(
            f, post < 0 ? f.Integer(1) : ids.at(Size(post)));
      }
    }
  } catch (const std::exception&) {
    Runtime::Get().Recall(ids);
    throw;
  }
}

inline void Icollective(const Frame& f) {
  Collective call{static_cast<CollectiveKind>(f.fields.kind), 0, Int(f.fields.root),
                  f.Counts("send"), f.Counts("receive")};
  call.checksums = {static_cast<std::uint64_t>(f.fields.terms),
                    static_cast<std::uint64_t>(f.fields.balance)};
  call.in_turns = f.fields.in_turns != 0;
  const int op = Int(f.fields.op);
  f.SetInteger(0, Runtime::Get().Icollective(f.memory, f.GetCall(), std::move(call), op,
                                             f.Operand(1), f.Integer(2)));
}

inline void WaitCollective(const Frame& f) {
  Runtime::Get().WaitCollective(f.memory, f.GetCall(), f.Integer(1), f.Result(0));
}

inline void Ready(const Frame& f) {
  std::vector<RequestId> ids(f.Operand(1).bytes / sizeof(RequestId));
  f.memory.Read(ids.data(), f.Operand(1));
  f.SetInteger(0, Runtime::Get().Ready(f.GetCall(), ids, f.fields.blocks != 0));
}

inline void Probe(const Frame& f) {
  const auto found =
      Runtime::Get().Probe(f.GetCall(), f.Integer(1), f.Integer(2), f.fields.blocks != 0);
  const Envelope envelope = found.value_or(Envelope{});
  f.SetInteger(0, found.has_value());
  f.SetInteger(1, envelope.peer);
  f.SetInteger(2, envelope.tag);
  f.SetInteger(3, Elements(f, envelope));
}

inline void Drop(const Frame& f) { Runtime::Get().Drop(f.GetCall(), f.Integer(1)); }

inline void Store(const Frame& f) {
  f.SetInteger(0, Runtime::Get().Store(f.memory, f.GetCall(), f.Operands(1)));
}

inline void Load(const Frame& f) {
  Runtime::Get().Load(f.memory, f.GetCall(), f.Integer(1), f.Results());
}

inline void Require(const Frame& f) {
  if (!f.Integer(1)) throw PlacedError(std::string(f.Text("text")));
}

inline ffi::Error Failure(const std::string& text) {
  Runtime::Get().KeepError(text);
  return ffi::Error::Internal("mpiad: " + text);
}

// No exception may unwind into XLA.
inline ffi::Error Run(void (*body)(const Frame&), Memory& memory, ffi::RemainingArgs args,
                      ffi::RemainingRets rets, ffi::Dictionary attrs) {
  std::string_view site = "compiled code";
  try {
    const Frame frame(memory, args, rets, attrs);
    site = frame.Site();
    body(frame);
    memory.Finish();
    return ffi::Error::Success();
  } catch (const PlacedError& error) {
    return Failure(error.what());
  } catch (const std::exception& error) {
    return Failure(Runtime::Get().Place(site) + error.what());
  }
}

}  // namespace mpiad

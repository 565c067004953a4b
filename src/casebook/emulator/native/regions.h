// The host memory that the card may touch. A kernel's addresses are the host's own, checked against this list.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using i16 = short;
using i32 = int;
using i64 = long;

struct Region {
  u64 start, end;
};

struct Regions {
  const Region *all;
  u64 count;

  // An empty region if there is none.
  Region around(u64 address) const {
    for (u64 index = count; index--;)
      if (address - all[index].start < all[index].end - all[index].start) return all[index];
    return {0, 0};
  }

  bool hold(u64 address, u64 bytes) const {
    Region region = around(address);
    return address < region.end && bytes <= region.end - address;
  }
};

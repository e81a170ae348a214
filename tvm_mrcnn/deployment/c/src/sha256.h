// SHA-256 (FIPS 180-4), for the library's checksum. A device cannot be assumed to have OpenSSL.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>

namespace tvm_mrcnn {

inline std::string Sha256(std::string data) {
  // The constants are the first 32 bits of the fractions of the primes' cube roots, and of their square roots.
  std::array<uint32_t, 64> constants;
  std::array<uint32_t, 8> hash;
  auto fraction = [](double root) { return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32)); };
  for (int number = 2, found = 0; found < 64; ++number) {
    int divisor = 2;
    while (number % divisor) ++divisor;
    if (divisor < number) continue;
    if (found < 8) hash[found] = fraction(std::sqrt(number));
    constants[found++] = fraction(std::cbrt(number));
  }

  const uint64_t bits = uint64_t{data.size()} * 8;
  data += '\x80';
  data.append((120 - data.size() % 64) % 64, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) data += static_cast<char>(bits >> shift);

  auto turn = [](uint32_t word, int by) { return word >> by | word << (32 - by); };
  for (size_t block = 0; block < data.size(); block += 64) {
    std::array<uint32_t, 64> words{};
    for (int i = 0; i < 64; ++i) words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(data[block + i]);
    for (int i = 16; i < 64; ++i) {
      const uint32_t early = words[i - 15], late = words[i - 2];
      words[i] = words[i - 16] + (turn(early, 7) ^ turn(early, 18) ^ early >> 3) + words[i - 7] +
                 (turn(late, 17) ^ turn(late, 19) ^ late >> 10);
    }
    auto state = hash;
    for (int i = 0; i < 64; ++i) {
      const auto [a, b, c, d, e, f, g, h] = state;
      const uint32_t first =
          h + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + ((e & f) ^ (~e & g)) + constants[i] + words[i];
      const uint32_t second = (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      state = {first + second, a, b, c, d + first, e, f, g};
    }
    for (int i = 0; i < 8; ++i) hash[i] += state[i];
  }

  char text[65];
  for (int i = 0; i < 8; ++i) std::snprintf(text + 8 * i, 9, "%08x", hash[i]);
  return text;
}

}  // namespace tvm_mrcnn
